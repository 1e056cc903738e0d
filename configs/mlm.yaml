# Pretrains a small ModernBERT on Python's own documentation, offline, in under three minutes on one core.
#
# On your own folders:    --data.train '[{path: text/zh, quota: 2000}, {path: text/en, quota: 2000}]'
#                         --data.tokenizer google-bert/bert-base-multilingual-cased
# From existing weights:  --model.model distilbert/distilbert-base-uncased --model.model_config null
#                         --model.learning_rate 5e-5
# Give each such run its own --trainer.default_root_dir.

model:
  class_path: lightning_llm.MLMModule
  init_args:
    model_config:
      model_type: modernbert
      hidden_size: 128
      intermediate_size: 256
      num_hidden_layers: 3
      num_attention_heads: 4
      local_attention: 16
      max_position_embeddings: 128
    learning_rate: 3e-3
    weight_decay: 1e-5
    schedule: wsd
    warmup_steps: 0.05
    decay_share: 0.3

data:
  class_path: lightning_llm.MLMDataModule
  init_args:
    train: demo://text
    val_size: 200
    # The built-in bytes tokenizer has no mask token. A tokenizer that has one keeps its own.
    mask_token: <mask>
    max_length: 128
    batch_tokens: 1024
    batches_per_step: 2

trainer:
  default_root_dir: runs/mlm
  max_steps: 600
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
