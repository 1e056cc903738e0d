# Cortex, stage 6 of 7: DPO.

model:
  class_path: lightning_llm.DPOModule
  init_args:
    model: runs/cortex/5_mixed_sft/model
    beta: 0.1
    nll_loss_coef: 0.2
    learning_rate: 1e-6
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.DPODataModule
  init_args:
    train: ms://qibin0506/cortex-train-data-v2/dpo.pkl
    chat_template: cortex
    val_size: 256
    max_length: 2048
    batch_tokens: 8192
    batches_per_step: 8

trainer:
  default_root_dir: runs/cortex/6_dpo
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
