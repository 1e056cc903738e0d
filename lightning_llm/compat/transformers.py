"""What this package needs of transformers beyond its public interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from transformers import GenerationConfig, PreTrainedConfig, modeling_utils

# A config's own attention implementation. The public setter changes its sub-configs too, and checks the model anew.
ATTENTION_ATTRIBUTE = "_attn_implementation_internal"
# The function through which a layer runs, once gradient checkpointing is on.
CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"


def has_class_for(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Whether transformers itself has a model of this auto class's kind for `config`."""
    return type(config) in auto_class._model_mapping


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
