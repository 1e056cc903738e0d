# A tiny model samples its own sums, and learns at each token what a teacher would have said, offline, in about a
# minute. Watch val/kl:
#   lightning-llm generate runs/distill_on_policy --prompt "27+48" --temperature 0
#
# Both demo models are trained on first use, and kept in the cache. Add reward_funcs to learn from rewards as well.

model:
  class_path: lightning_llm.GRPOModule
  init_args:
    model: demo://novice
    teacher: demo://expert
    num_generations: 1
    max_completion_length: 6
    learning_rate: 1e-3
    schedule: linear
    warmup_steps: 5

data:
  class_path: lightning_llm.GRPODataModule
  init_args:
    train: demo://sums
    val_size: 100
    max_length: 16
    batch_tokens: 448  # 32 prompts of 8 tokens, each with 6 for its completion
    batches_per_step: 2

trainer:
  default_root_dir: runs/distill_on_policy
  max_steps: 300
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
