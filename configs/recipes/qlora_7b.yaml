# Fine-tunes a model of 7B parameters with QLoRA on one GPU. Give it --data.train 'chats/*.jsonl'.
# It needs the quantize extra. `lightning-llm estimate --gpu NAME` says whether it fits yours.
#
# Another model:    --model.model meta-llama/Llama-3.1-8B-Instruct
# On several GPUs:  --config configs/trainer/ddp.yaml

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: mistralai/Mistral-7B-Instruct-v0.3
    quantize: 4bit
    lora: {r: 16}
    gradient_checkpointing: true
    optimizer: adamw_8bit
    learning_rate: 2e-4
    schedule: cosine
    warmup_steps: 0.03
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://chat
    val_size: 50
    max_length: 2048
    batch_tokens: 2048
    batches_per_step: 8

trainer:
  default_root_dir: runs/qlora_7b
  max_epochs: 1
  gradient_clip_val: 1.0

save_every: 50
validate_every: 100
