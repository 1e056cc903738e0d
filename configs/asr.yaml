# Trains a small Conformer on generated speech, offline, in about a minute on two cores. Then:
#
#     lightning-llm transcribe runs/asr AUDIO...
#
# For real speech, start from recipes/spoken_digits.yaml or recipes/librispeech.yaml.

model:
  class_path: lightning_llm.ASRModule
  init_args:
    model_config:
      hidden_size: 64
      num_layers: 2
      kernel_size: 9
      subsampling_channels: 16
      dropout: 0.0
    learning_rate: 3e-3
    weight_decay: 0.01
    schedule: cosine
    warmup_steps: 0.1

data:
  class_path: lightning_llm.ASRDataModule
  init_args:
    train: demo://speech
    val_size: 50
    normalize: per_clip
    vad: true
    batch_frames: 2000
    batches_per_step: 1
    time_masks: 1
    time_mask_share: 0.02

trainer:
  default_root_dir: runs/asr
  max_steps: 500
  gradient_clip_val: 1.0

save_every: 100
validate_every: 100
