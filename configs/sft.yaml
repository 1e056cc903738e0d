# Teaches a small Llama to answer simple questions, offline, in about a minute. Then ask it:
#   lightning-llm generate runs/sft --prompt "What comes after March?" --temperature 0
#
# To fine-tune a real model on your own files, start from recipes/smollm2_sft.yaml.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 96
      intermediate_size: 256
      num_hidden_layers: 2
      num_attention_heads: 4
      max_position_embeddings: 256
      tie_word_embeddings: true
    learning_rate: 3e-3
    schedule: cosine
    warmup_steps: 0.05
    sample_prompts: ["What comes after March?", "Hello! What comes before Friday?"]
    sample_temperature: 0

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://chat
    val_size: 50
    max_length: 256
    batch_tokens: 512
    batches_per_step: 2

trainer:
  default_root_dir: runs/sft
  max_steps: 900
  gradient_clip_val: 1.0

save_every: 150
validate_every: 150
