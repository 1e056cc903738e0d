# Teaches the model of small_pretrain.yaml to answer questions. It never trains on the quiz's own wording.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model: runs/crawl/pretrain/model
    optimizer: muon
    learning_rate: 3e-3
    schedule: cosine
    warmup_steps: 0.05
    sample_prompts: ["Quick question. What comes after March?"]
    sample_temperature: 0

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://chat
    val_size: 50
    decontaminate: {path: configs/recipes/crawl/quiz.jsonl, text_field: question}
    decontaminate_words: 6
    max_length: 256
    batch_tokens: 1024
    batches_per_step: 1

trainer:
  default_root_dir: runs/crawl/sft
  max_steps: 300
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
