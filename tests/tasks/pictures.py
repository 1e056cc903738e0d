"""Tiny image-text models with their real kind of processor."""

from tests.harness.tiny import LLAMA

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWER = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 32}
TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
LLAVA = {
    "model_type": "llava",
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
    "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False, "patch_size": 16},
    "text_config": LLAMA,
}
LLAVA_PROCESSOR = {
    "processor_class": "LlavaProcessor",
    "patch_size": 16,
    "image_processor": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}},
}
IDEFICS = {"model_type": "idefics3", "scale_factor": 2, "vision_config": TOWER, "text_config": LLAMA}
