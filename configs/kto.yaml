# Improves a tiny model's sums from answers that are marked good or bad, offline, in about a minute.
# Watch val/rewards/margins:
#   lightning-llm generate runs/kto --prompt "27+48" --temperature 0
#
# demo://novice is half-way through learning these sums. It is trained on first use, and kept in the cache.

model:
  class_path: lightning_llm.KTOModule
  init_args:
    model: demo://novice
    beta: 0.5
    learning_rate: 5e-4
    schedule: linear
    warmup_steps: 5
    sample_prompts: ["27+48"]
    sample_temperature: 0

data:
  class_path: lightning_llm.KTODataModule
  init_args:
    train: demo://feedback
    val_size: 200
    max_length: 16
    batch_tokens: 416
    batches_per_step: 2

trainer:
  default_root_dir: runs/kto
  max_steps: 300
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
