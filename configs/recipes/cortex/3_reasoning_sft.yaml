# Cortex, stage 3 of 7: SFT on answers with reasoning.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: runs/cortex/2_pretrain_long/model
    learning_rate: 5e-5
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: ms://qibin0506/cortex-train-data-v2/cot_sft.pkl
    chat_template: cortex
    val_size: 256
    max_length: 2048
    batch_tokens: 16384
    batches_per_step: 8

trainer:
  default_root_dir: runs/cortex/3_reasoning_sft
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
