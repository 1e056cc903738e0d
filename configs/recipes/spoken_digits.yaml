# Spoken digits from scratch, in a few minutes on two cores.
#
# The data is the Free Spoken Digit Dataset (Zohar Jackson and others, CC BY-SA 4.0): 3,000 clips from six speakers.
# Its official test set is the recordings numbered 0 to 4. docs/speech.md shows how to write the two manifests.
#
#     lightning-llm fit --config configs/recipes/spoken_digits.yaml
#     lightning-llm test --config configs/recipes/spoken_digits.yaml

model:
  class_path: lightning_llm.ASRModule
  init_args:
    model_config:
      hidden_size: 80
      num_layers: 3
      num_heads: 2
      kernel_size: 15
      # A quick "three" lasts under 20 frames and needs six outputs.
      subsampling: 2
      subsampling_channels: 16
      dropout: 0.0
    learning_rate: 2e-3
    weight_decay: 0.05
    schedule: cosine
    warmup_steps: 0.1

data:
  class_path: lightning_llm.ASRDataModule
  init_args:
    train: fsdd/train.jsonl
    test: fsdd/test.jsonl
    val_size: 200
    # Within one short word, each bin's own mean is much of what tells the words apart.
    normalize: per_clip
    batch_frames: 1200
    batches_per_step: 1
    max_clip_frames: 300
    speeds: [0.9, 1.0, 1.1]
    frequency_masks: 2
    frequency_mask_bins: 10
    time_masks: 2
    time_mask_share: 0.1
    cache_features: true

trainer:
  default_root_dir: runs/spoken_digits
  max_epochs: 25
  gradient_clip_val: 1.0
