# Teaches a small Llama to prefer right answers, offline, in about a minute.
#
# As the stage after sft.yaml:  --model.model runs/sft/model --model.model_config null --model.learning_rate 1e-4
# To tune a real model on your own files, start from recipes/smollm2_dpo.yaml.

model:
  class_path: lightning_llm.DPOModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 96
      intermediate_size: 256
      num_hidden_layers: 2
      num_attention_heads: 4
      max_position_embeddings: 256
      tie_word_embeddings: true
    beta: 0.1
    nll_loss_coef: 1.0
    learning_rate: 2e-3
    schedule: cosine
    warmup_steps: 0.05
    sample_prompts: ["What comes after March?"]
    sample_temperature: 0

data:
  class_path: lightning_llm.DPODataModule
  init_args:
    train: demo://preferences
    val_size: 50
    max_length: 256
    batch_tokens: 512
    batches_per_step: 2

trainer:
  default_root_dir: runs/dpo
  max_steps: 400
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
