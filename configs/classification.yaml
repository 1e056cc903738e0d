# Teaches a small encoder whether a question asks for a day, a month or a letter, offline, in under a minute.
# Watch val/accuracy and val/macro_f1:
#   lightning-llm score runs/classification demo://topics
#
# From a real model:  --model.model distilbert/distilbert-base-uncased --model.model_config null
#                     --model.learning_rate 5e-5 --data.train reviews.csv

model:
  class_path: lightning_llm.ClassificationModule
  init_args:
    model_config:
      model_type: modernbert
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      classifier_pooling: mean
    learning_rate: 2e-3
    schedule: cosine
    warmup_steps: 0.1

data:
  class_path: lightning_llm.ClassificationDataModule
  init_args:
    train: demo://topics
    val_size: 100
    max_length: 256
    batch_tokens: 512
    batches_per_step: 2

trainer:
  default_root_dir: runs/classification
  max_steps: 200
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
