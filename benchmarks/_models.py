"""The causal models that the benchmarks train."""

from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"small": "the small Llama", "135M": "SmolLM2-135M"}
SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
TINY_LLAMA = SMALL_LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 267}


def new_model(name: str) -> Any:
    """In float32, with the same weights each time."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if name == "135M":
        return AutoModelForCausalLM.from_pretrained(TOKENIZER, dtype=torch.float32)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL_LLAMA))
