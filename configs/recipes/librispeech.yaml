# A Conformer of about 26 million weights on LibriSpeech (Vassil Panayotov and others, CC BY 4.0). It is meant for GPUs.
#
# The corpus is read as it unpacks, with no manifest to write. The settings are common ones for Conformer-CTC. They
# have not been run to the end with this package, so no error rate is claimed for them.

model:
  class_path: lightning_llm.ASRModule
  init_args:
    model_config:
      hidden_size: 256
      num_layers: 16
      num_heads: 4
      kernel_size: 31
      subsampling: 4
      subsampling_channels: 256
      dropout: 0.1
    learning_rate: 1e-3
    weight_decay: 0.01
    schedule: cosine
    warmup_steps: 0.08
    min_lr_ratio: 0.01

data:
  class_path: lightning_llm.ASRDataModule
  init_args:
    train: LibriSpeech/train-*
    val:
      - {path: LibriSpeech/dev-clean, name: clean}
      - {path: LibriSpeech/dev-other, name: other}
    test:
      - {path: LibriSpeech/test-clean, name: clean}
      - {path: LibriSpeech/test-other, name: other}
    lowercase: true
    alphabet: "abcdefghijklmnopqrstuvwxyz'"
    batch_frames: 40000
    batches_per_step: 8
    num_workers: 4
    speeds: [0.9, 1.0, 1.1]
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 10
    time_mask_share: 0.05

trainer:
  default_root_dir: runs/librispeech
  max_epochs: 60
  precision: bf16-mixed
  gradient_clip_val: 5.0

save_every: 2000
