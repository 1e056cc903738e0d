# Tunes the result of smollm2_sft.yaml on your preference pairs with LoRA. Give it --data.train 'pairs/*.jsonl'.
#
# Without the SFT stage:  --model.model HuggingFaceTB/SmolLM2-135M-Instruct

model:
  class_path: lightning_llm.DPOModule
  init_args:
    model: runs/smollm2_sft/model
    lora: {r: 16}
    beta: 0.1
    nll_loss_coef: 0.2
    learning_rate: 2e-4
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1
    sample_prompts: ["Give three tips for staying healthy."]

data:
  class_path: lightning_llm.DPODataModule
  init_args:
    train: demo://preferences
    val_size: 50
    max_length: 1024
    batch_tokens: 1024
    batches_per_step: 4

trainer:
  default_root_dir: runs/smollm2_dpo
  max_epochs: 1
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
