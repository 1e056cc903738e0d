# Fine-tunes SmolVLM-256M on conversations with images, leaving its vision tower as it is:
#   lightning-llm fit --config configs/recipes/smolvlm_sft.yaml --data.train conversations.jsonl

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    freeze_vision_tower: true
    learning_rate: 2e-5
    schedule: cosine
    warmup_steps: 0.03

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: conversations.jsonl
    # One view of 64 tokens for each image. Splitting gives up to 17, and keeps small print legible.
    image_processor_kwargs: {do_image_splitting: false}
    val_size: 50
    max_length: 2048
    batch_tokens: 2048
    batches_per_step: 8
    num_workers: 2

trainer:
  default_root_dir: runs/smolvlm_sft
  max_epochs: 1
  gradient_clip_val: 1.0
