"""The causal models that the benchmarks train."""

from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 16
MODELS = {"135M": "SmolLM2-135M", "small": "the small Llama"}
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
# The shape of Llama 3.2 1B.
LARGE_LLAMA = SMALL_LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LARGE_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
DRAWN: dict[str, dict[str, Any]] = {"tiny": TINY_LLAMA, "small": SMALL_LLAMA, "1B": LARGE_LLAMA}


def new_model(name: str, device: str = "cpu", scores: bool = False) -> Any:
    """In float32, with the same weights each time. On the device `meta` it has only their shapes.

    With `scores` it is a reward model.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    kind, head = (AutoModelForSequenceClassification, {"num_labels": 1}) if scores else (AutoModelForCausalLM, {})
    torch.manual_seed(0)
    if name == "135M":
        return kind.from_pretrained(TOKENIZER, dtype=torch.float32, **head)
    with torch.device(device):
        return kind.from_config(AutoConfig.for_model(**DRAWN[name], **head))


def with_adapter(model: Any) -> Any:
    """Under our default LoRA, drawn alike each time."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"))
