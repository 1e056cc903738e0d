"""Pretraining a causal language model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_llm.core.module.next_token import NextTokenModule


class PretrainModule(NextTokenModule):
    """Next-token prediction for any transformers causal language model."""

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        return self._next_token_sums(batch, accuracy=False)
