# Pretrains a small Llama on Python's own documentation, offline, in about two minutes on two cores.
#
# On your own text:       --data.train 'corpus/*.jsonl' --data.tokenizer HuggingFaceTB/SmolLM2-135M
# From existing weights:  --model.model distilbert/distilgpt2 --model.model_config null --model.learning_rate 5e-5
# Give each such run its own --trainer.default_root_dir.

model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 128
      intermediate_size: 384
      num_hidden_layers: 3
      num_attention_heads: 4
      max_position_embeddings: 256
      tie_word_embeddings: true
    learning_rate: 3e-3
    weight_decay: 0.1
    schedule: wsd
    warmup_steps: 0.15
    decay_share: 0.3
    sample_prompts: ["Return the ", "The module "]

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train: demo://text
    val_size: 50
    max_length: 256
    batch_tokens: 1024
    batches_per_step: 2

trainer:
  default_root_dir: runs/pretrain
  max_steps: 200
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
