# Cortex, stage 4 of 7: GSPO, with rewards for the right number, the think and answer format, and stopping in time.

model:
  class_path: lightning_llm.GRPOModule
  init_args:
    model: runs/cortex/3_reasoning_sft/model
    reward_funcs:
      - lightning_llm.numeric_answer_reward
      - lightning_llm.think_format_reward
      - lightning_llm.length_reward
    reward_weights: [1.0, 0.2, 0.2]
    importance_sampling_level: sequence
    loss_type: grpo
    epsilon: 3e-4
    epsilon_high: 4e-4
    num_generations: 16
    num_iterations: 4
    max_completion_length: 1024
    gradient_checkpointing: true
    learning_rate: 1e-6
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.GRPODataModule
  init_args:
    train: ms://qibin0506/cortex-train-data-v2/grpo.pkl
    chat_template: cortex
    val_size: 64
    max_length: 1024
    batch_tokens: 36864
    batches_per_step: 8

trainer:
  default_root_dir: runs/cortex/4_gspo
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
