# From raw text to a chat model, offline, in under ten minutes on two cores. This is the first of two configs:
#
#   lightning-llm tokenizer --config configs/recipes/crawl/small_pretrain.yaml \
#       --vocab_size 2048 --output runs/crawl/tokenizer
#   lightning-llm fit --config configs/recipes/crawl/small_pretrain.yaml
#   lightning-llm fit --config configs/recipes/crawl/small_sft.yaml
#   lightning-llm evaluate runs/crawl/pretrain runs/crawl/sft --tasks configs/recipes/crawl/quiz.yml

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
    optimizer: muon
    learning_rate: 8e-3
    weight_decay: 0.1
    max_tokens: 800K
    schedule: wsd
    warmup_steps: 0.05
    decay_share: 0.25
    sample_prompts: ["Return the", "The month after"]

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train:
      - {path: "demo://text", name: documentation, weight: [[75%, 1], [85%, 0.8]]}
      # Annealing: true sentences about days, months and letters come in while the learning rate falls.
      - {path: "demo://preferences", name: facts, text_field: chosen, weight: [[75%, 0], [85%, 0.2]]}
    val_size: 50
    dedup: near
    decontaminate: {path: configs/recipes/crawl/quiz.jsonl, text_field: question}
    decontaminate_words: 6  # The quiz's questions are that short.
    tokenizer: runs/crawl/tokenizer
    max_length: 256
    batch_tokens: 1024
    batches_per_step: 2

trainer:
  default_root_dir: runs/crawl/pretrain
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
