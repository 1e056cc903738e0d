# Improves a tiny model's sums from right-or-wrong rewards alone, offline, in about two minutes. Watch val/reward:
#   lightning-llm generate runs/grpo --prompt "27+48" --temperature 0
#
# demo://novice is half-way through learning these sums. It is trained on first use, and kept in the cache.
# As GSPO:  --model.importance_sampling_level sequence --model.num_iterations 2
#           --model.epsilon 3e-4 --model.epsilon_high 4e-4
# For a real model, start from recipes/gsm8k.yaml.

model:
  class_path: lightning_llm.GRPOModule
  init_args:
    model: demo://novice
    reward_funcs: [lightning_llm.numeric_answer_reward]
    num_generations: 8
    max_completion_length: 6
    learning_rate: 5e-4
    schedule: linear
    warmup_steps: 5

data:
  class_path: lightning_llm.GRPODataModule
  init_args:
    train: demo://sums
    val_size: 100
    max_length: 16
    batch_tokens: 896  # 16 prompts of 8 tokens, each with 8 x 6 for its completions
    batches_per_step: 2

trainer:
  default_root_dir: runs/grpo
  max_steps: 200
  gradient_clip_val: 1.0

save_every: 50
validate_every: 25
