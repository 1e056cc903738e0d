# Pretrains a Llama of 123M parameters with Muon, on half a million tokens a step. Give it --data.train 'corpus/*.jsonl'.
#
# On several GPUs:  --config configs/trainer/ddp.yaml, or fsdp.yaml. The steps are the same.
# With AdamW:       --model.optimizer adamw --model.learning_rate 1e-3

model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 768
      intermediate_size: 2048
      num_hidden_layers: 12
      num_attention_heads: 12
      max_position_embeddings: 2048
      tie_word_embeddings: true
    optimizer: muon
    learning_rate: 2e-3
    weight_decay: 0.1
    schedule: wsd
    warmup_steps: 0.02
    decay_share: 0.3
    sample_prompts: ["The history of "]

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train: demo://text
    tokenizer: HuggingFaceTB/SmolLM2-135M
    val_size: 50
    max_length: 2048
    batch_tokens: 16384
    batches_per_step: 32

trainer:
  default_root_dir: runs/muon_pretrain
  max_epochs: 1
  gradient_clip_val: 1.0

save_every: 200
validate_every: 200
