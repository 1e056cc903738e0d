# Cortex, stage 1 of 7: pretraining at length 512. It needs the modelscope extra. See docs/cortex.md.
#
# The files hold ids, so put the tokens/ folder of github.com/qibin0506/Cortex, at their version, in the working folder.

model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model_config:
      model_type: mixtral
      hidden_size: 768
      intermediate_size: 1024
      num_hidden_layers: 24
      num_attention_heads: 12
      num_key_value_heads: 4
      num_local_experts: 8
      num_experts_per_tok: 2
      max_position_embeddings: 2048
      tie_word_embeddings: true
    aux_loss_coef: 0.001
    weight_decay: 0.1
    learning_rate: 5e-4
    schedule: cosine
    warmup_steps: 0.1
    min_lr_ratio: 0.1

data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train:
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_0.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_1.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_2.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_3.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_4.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_5.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_6.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_7.pkl
      - ms://qibin0506/cortex-train-data-v2/mobvoi_seq_monkey_short_8.pkl
      - ms://qibin0506/cortex-train-data-v2/wikipedia.pkl
    shuffle: false  # The files are read in this order.
    tokenizer: ./tokens
    val_size: 256
    max_length: 512
    batch_tokens: 16384
    batches_per_step: 32

trainer:
  default_root_dir: runs/cortex/1_pretrain_short
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0

save_every: 500
validate_every: 500
