# Cortex, stage 7 of 7: distillation into a small dense model, which starts from scratch.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 512
      intermediate_size: 1536
      num_hidden_layers: 12
      num_attention_heads: 8
      num_key_value_heads: 4
      max_position_embeddings: 2048
      tie_word_embeddings: true
    teacher: runs/cortex/6_dpo/model
    distillation_weight: 0.4
    learning_rate: 5e-4
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train:
      - ms://qibin0506/cortex-train-data-v2/cot_sft.pkl
      - ms://qibin0506/cortex-train-data-v2/mix_sft.pkl
    shuffle: false  # The files are read in this order.
    tokenizer: runs/cortex/6_dpo/model
    val_size: 256
    max_length: 2048
    batch_tokens: 16384
    batches_per_step: 8

trainer:
  default_root_dir: runs/cortex/7_distill
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
