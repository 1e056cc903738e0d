"""What this package needs of transformers beyond its public interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, modeling_utils

# A config's own attention implementation. The public setter changes its sub-configs too, and checks the model anew.
ATTENTION_ATTRIBUTE = "_attn_implementation_internal"
# The function through which a layer runs, once gradient checkpointing is on.
CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"
_LOADED_IN = ("is_loaded_in_4bit", "is_loaded_in_8bit")


def has_class_for(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Whether transformers itself has a model of this auto class's kind for `config`."""
    return type(config) in auto_class._model_mapping


def float32_modules(model: Any) -> list[str]:
    """The names of the modules that the model wants in float32, whatever the precision of the rest."""
    return [*(model._keep_in_fp32_modules or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def can_count_outputs(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Whether `outputs_for` serves the CTC model of this config."""
    return hasattr(auto_class._model_mapping[type(config)], "_get_feat_extract_output_lengths")


def outputs_for(model: Any, lengths: Tensor) -> Tensor:
    """How many outputs a CTC model gives for inputs of these lengths."""
    outputs: Tensor = model._get_feat_extract_output_lengths(lengths)
    return outputs.long()


def forget_quantizer(model: nn.Module) -> None:
    """Remove all by which transformers would save a model, whose weights are whole again, as a quantised one."""
    for part in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
        for name in ("hf_quantizer", "hf_device_map", "quantization_method", "is_quantized", *_LOADED_IN):
            vars(part).pop(name, None)
        for name in ("quantization_config", "_is_quantized", "_pre_quantization_dtype"):
            vars(part.config).pop(name, None)
        # Saving undoes the conversions of loading, and the one that reads quantised weights has no reverse.
        if conversions := vars(part).get("_weight_conversions"):
            part._weight_conversions = [each for each in conversions if not _reads_quantized(each)]  # type: ignore[assignment]


def _reads_quantized(conversion: Any) -> bool:
    return any(type(step).__name__.startswith("Bnb") for step in getattr(conversion, "operations", ()))


def writing_weights_with(write: Callable[..., None]) -> AbstractContextManager[object]:
    """Within the block, `save_pretrained` calls `write` in place of safetensors' `save_file`."""
    return patch.object(modeling_utils, "safe_save_file", write)


@contextmanager
def saving_as_is() -> Iterator[None]:
    """Within the block, `save_pretrained` neither unwraps a model nor checks its generation settings."""
    with (
        # The model is in no wrapper. To find that out, transformers would have accelerate import DeepSpeed.
        patch.object(modeling_utils, "unwrap_model", lambda model, *_, **__: model),
        # transformers loads settings that it refuses to save, such as a temperature without do_sample.
        patch.object(GenerationConfig, "validate"),
    ):
        yield
