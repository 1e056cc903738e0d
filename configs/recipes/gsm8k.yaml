# GRPO on GSM8K's word problems. It needs the datasets extra and, at this size, a GPU.
#
# From your own copy:  --data.train gsm8k_train.jsonl
# A model must already solve some problems, or no group has anything to teach: see train/frac_reward_zero_std.

model:
  class_path: lightning_llm.GRPOModule
  init_args:
    model: Qwen/Qwen2.5-0.5B-Instruct
    reward_funcs: [lightning_llm.numeric_answer_reward, lightning_llm.length_reward]
    reward_weights: [1.0, 0.5]
    num_generations: 8
    max_completion_length: 400
    epsilon_high: 0.28
    gradient_checkpointing: true
    learning_rate: 2e-6
    warmup_steps: 10

data:
  class_path: lightning_llm.GRPODataModule
  init_args:
    train:
      - {path: openai/gsm8k, config: main, split: train}
    val_size: 128
    system_prompt: "Reason step by step, and end with the final number after ####."
    max_length: 384
    batch_tokens: 16384  # 4 prompts, each with 8 x 400 for its completions
    batches_per_step: 8

trainer:
  default_root_dir: runs/gsm8k
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 25
validate_every: 25
