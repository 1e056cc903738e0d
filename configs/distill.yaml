# Distils a tiny model that can add into one of half its width, offline, in about two minutes. Watch val/kl:
#   lightning-llm generate runs/distill --prompt "27+48" --temperature 0
#
# demo://expert is trained on first use, and kept in the cache.
# From the result of sft.yaml:  --model.teacher runs/sft/model --data.train demo://chat --data.max_length 256
# PretrainModule takes the same options.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 32
      intermediate_size: 96
      num_hidden_layers: 2
      num_attention_heads: 4
      initializer_range: 0.1
    teacher: demo://expert
    distillation_weight: 0.4
    distillation_temperature: 1.0
    learning_rate: 5e-3
    schedule: wsd
    warmup_steps: 0.05
    decay_share: 0.3
    sample_prompts: ["27+48"]
    sample_temperature: 0

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://sums
    val_size: 100
    max_length: 16
    batch_tokens: 260
    batches_per_step: 2

trainer:
  default_root_dir: runs/distill
  max_steps: 700
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
