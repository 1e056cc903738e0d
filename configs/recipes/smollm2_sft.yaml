# Fine-tunes SmolLM2-135M-Instruct on your conversations with LoRA. Give it --data.train 'chats/*.jsonl'.
#
# All weights:          --model.lora null --model.learning_rate 5e-5
# From the base model:  --model.model HuggingFaceTB/SmolLM2-135M --data.chat_template HuggingFaceTB/SmolLM2-135M-Instruct

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16}
    learning_rate: 5e-4
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1
    sample_prompts: ["Give three tips for staying healthy."]

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://chat
    val_size: 50
    max_length: 1024
    batch_tokens: 1024
    batches_per_step: 4

trainer:
  default_root_dir: runs/smollm2_sft
  max_epochs: 1
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
