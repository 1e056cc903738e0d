# Teaches a small LLaVA the colour and the side of a shape in a picture, offline, in under a minute.
# It needs the images extra. Then ask it:
#   lightning-llm generate runs/sft_images --image shape.png --prompt "Which colour?" --temperature 0
#
# To fine-tune a real model on your own files, start from recipes/smolvlm_sft.yaml.

model:
  class_path: lightning_llm.SFTModule
  init_args:
    model_config:
      model_type: llava
      vision_feature_layer: -1
      vision_feature_select_strategy: full
      vision_config:
        model_type: siglip_vision_model
        vision_use_head: false
        image_size: 32
        patch_size: 16
        hidden_size: 32
        intermediate_size: 64
        num_hidden_layers: 1
        num_attention_heads: 2
      text_config:
        model_type: llama
        hidden_size: 64
        intermediate_size: 128
        num_hidden_layers: 2
        num_attention_heads: 4
        initializer_range: 0.1
    learning_rate: 3e-3
    schedule: cosine
    warmup_steps: 0.05

data:
  class_path: lightning_llm.SFTDataModule
  init_args:
    train: demo://images
    tokenizer: bytes
    processor:
      processor_class: LlavaProcessor
      patch_size: 16
      image_processor:
        image_processor_type: SiglipImageProcessor
        size: {height: 32, width: 32}
    val_size: 50
    max_length: 128
    batch_tokens: 128
    batches_per_step: 2

trainer:
  default_root_dir: runs/sft_images
  max_steps: 150
  gradient_clip_val: 1.0

save_every: 50
validate_every: 50
