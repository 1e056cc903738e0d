# Cortex, stage 2 of 7: pretraining at length 2,048.

model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model: runs/cortex/1_pretrain_short/model
    weight_decay: 0.1
    learning_rate: 1e-4
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train:
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_long_0.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_long_1.pkl
    shuffle: false  # The files are read in this order.
    val_size: 256
    max_length: 2048
    batch_tokens: 16384
    batches_per_step: 32

trainer:
  default_root_dir: runs/cortex/2_pretrain_long
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
