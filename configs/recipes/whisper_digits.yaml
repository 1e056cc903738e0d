# Adapts whisper-tiny to spoken digits with LoRA, in a few minutes on two cores. It is scored on a speaker whom it has
# never heard. For your own corpus, change the model, the language and the three lines of data, and train for longer.
#
# The data is the Free Spoken Digit Dataset (Zohar Jackson and others, CC BY-SA 4.0). docs/speech.md shows how to write
# the manifests.
#
#     lightning-llm validate --config configs/recipes/whisper_digits.yaml    # before training
#     lightning-llm fit --config configs/recipes/whisper_digits.yaml

model:
  class_path: lightning_llm.ASRModule
  init_args:
    model: openai/whisper-tiny
    language: en
    lora: true
    # Whisper hears 30 seconds for every clip, so a backward pass through its encoder would triple the time.
    freeze_encoder: true
    # "7." and "seven" then count as the same word.
    normalizer: whisper_english
    beam_size: 1
    learning_rate: 1e-3
    schedule: cosine
    warmup_steps: 0.1

data:
  class_path: lightning_llm.ASRDataModule
  init_args:
    train: fsdd/five_speakers.jsonl
    val: fsdd/sixth_speaker.jsonl
    batches_per_step: 1

trainer:
  default_root_dir: runs/whisper_digits
  max_steps: 50
  gradient_clip_val: 1.0
