"""Supervised fine-tuning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.modules.causal import default_rate
from lightning_llm.modules.next_token import NextTokenModule


class SFTModule(NextTokenModule):
    """Next-token prediction on the labelled tokens of conversations. Logs `loss` and `mean_token_accuracy`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        learning_rate: The peak rate. Default with the default optimiser: 2e-5, or 2e-4 with `lora`.
    """

    _chats = True

    def __init__(
        self, model: str | Path | PreTrainedModel | None = None, *, learning_rate: float | None = None, **kwargs: Any
    ) -> None:
        learning_rate = default_rate(learning_rate, kwargs, full=2e-5, lora=2e-4)
        super().__init__(model, learning_rate=learning_rate, **kwargs)

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        return self._next_token_sums(batch, accuracy=True)
