# Continues ModernBERT-base on folders of Chinese, English, Japanese and Korean .txt files. It is sized for GPUs.
# Point each path at your own folder. A quota is a number of 512-token chunks an epoch: a folder with more is sampled,
# and one with fewer is repeated.
#
# From scratch:  --model.model null --model.model_config '{model_type: modernbert}' --data.tokenizer YOUR_TOKENIZER

model:
  class_path: lightning_llm.MLMModule
  init_args:
    model: answerdotai/ModernBERT-base
    learning_rate: 5e-4
    weight_decay: 1e-5
    schedule: wsd
    warmup_steps: 0.1
    decay_share: 0.1

data:
  class_path: lightning_llm.MLMDataModule
  init_args:
    train:
      - {path: text/zh, quota: 1_000_000}
      - {path: text/en, quota: 1_000_000}
      - {path: text/ja, quota: 1_000_000}
      - {path: text/ko, quota: 1_000_000}
    val_size: 2048
    max_length: 512
    mlm_probability: 0.3
    # 16 sequences a micro-batch and 112 micro-batches: 1,792 sequences a step.
    batch_tokens: 8192
    batches_per_step: 112

trainer:
  default_root_dir: runs/modernbert
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 200
validate_every: 200
