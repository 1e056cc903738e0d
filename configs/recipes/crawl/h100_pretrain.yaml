# From a raw crawl to a Llama of 1.2B parameters, on 100B tokens, for one node of eight H100s.
#
# It reads three folders of your own: corpus/web, corpus/code, and corpus/best, which holds the text to end on, such as
# textbooks and worked problems. benchmarks/ holds the test sets that you will report. docs/from-scratch.md has the
# commands, and the time and memory that `estimate` gives.

model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model_config:
      model_type: llama
      hidden_size: 2048
      intermediate_size: 5632
      num_hidden_layers: 24
      num_attention_heads: 16
      num_key_value_heads: 8
      max_position_embeddings: 4096
      tie_word_embeddings: true
    optimizer: muon
    learning_rate: 1e-3
    weight_decay: 0.1
    max_tokens: 100B
    schedule: wsd
    warmup_steps: 1000
    decay_share: 0.2
    sample_prompts: ["The history of"]

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train:
      - {path: corpus/web, weight: [[80%, 85], [85%, 50]]}
      - {path: corpus/code, weight: [[80%, 15], [85%, 20]]}
      - {path: corpus/best, weight: [[80%, 0], [85%, 30]]}
    val_size: 2048
    dedup: near
    decontaminate: benchmarks
    tokenizer: runs/crawl_h100/tokenizer
    max_length: 4096
    batch_tokens: 8192
    batches_per_step: 128
    num_workers: 2

trainer:
  default_root_dir: runs/crawl_h100/pretrain
  devices: 8
  strategy: ddp
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 1000
validate_every: 1000
