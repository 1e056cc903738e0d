# Teaches a tiny model to call a calculator instead of guessing, offline, in about three minutes.
# Watch val/reward and val/tools/call_frequency, and read the rollouts in runs/grpo_tools/samples.jsonl.
#
# demo://apprentice knows how to call the tool, but does so one time in four. It is trained on first use, and kept in
# the cache.

model:
  class_path: lightning_llm.GRPOModule
  init_args:
    model: demo://apprentice
    tools: [lightning_llm.demos.tools.calculator]
    max_tool_calling_iterations: 1
    reward_funcs: [lightning_llm.numeric_answer_reward]
    num_generations: 8
    max_completion_length: 80
    learning_rate: 1e-3
    schedule: linear
    warmup_steps: 5

data:
  class_path: lightning_llm.GRPODataModule
  init_args:
    train: demo://products
    val_size: 32
    max_length: 32
    batch_tokens: 2640  # 4 prompts of 20 tokens, each with 8 x 80 for its completions
    batches_per_step: 2

trainer:
  default_root_dir: runs/grpo_tools
  max_steps: 60
  gradient_clip_val: 1.0

save_every: 20
validate_every: 20
