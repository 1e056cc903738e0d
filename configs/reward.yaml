# Trains a small reward model to tell right answers from wrong and evasive ones, offline, in about a minute.
# Watch val/accuracy:
#   lightning-llm score runs/reward demo://preferences
#
# From a real model:  --model.model HuggingFaceTB/SmolLM2-135M-Instruct --model.model_config null
#                     --model.learning_rate 1e-5 --data.train 'pairs/*.jsonl'

model:
  class_path: lightning_llm.RewardModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      max_position_embeddings: 256
    center_rewards_coefficient: 0.01
    learning_rate: 2e-3
    schedule: cosine
    warmup_steps: 0.05

data:
  class_path: lightning_llm.DPODataModule
  init_args:
    train: demo://preferences
    val_size: 100
    max_length: 256
    batch_tokens: 1024
    batches_per_step: 2

trainer:
  default_root_dir: runs/reward
  max_steps: 500
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
