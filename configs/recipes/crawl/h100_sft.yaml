# Turns the model of h100_pretrain.yaml into a chat model, on the conversations in chats/.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: runs/crawl_h100/pretrain/model
    optimizer: muon
    learning_rate: 1e-4
    schedule: cosine
    warmup_steps: 0.03
    sample_prompts: ["Why is the sky blue?"]

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: chats
    val_size: 200
    dedup: near
    decontaminate: benchmarks
    max_length: 4096
    batch_tokens: 8192
    batches_per_step: 16

trainer:
  default_root_dir: runs/crawl_h100/sft
  devices: 8
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 2
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
