"""Tables of which peft trains a few tokens' rows, as it does for an adapter's new tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llm.modeling.transfer import send


def trains_rows(module: nn.Module) -> bool:
    """By its name, since peft need not be installed."""
    return type(module).__name__ == "TrainableTokensLayer"


def with_trained_rows(layer: Any, adapters: Sequence[str]) -> Tensor:
    """The whole table. peft's own `get_merged_weights` waits for the device, in every pass."""
    table: Tensor = layer.base_layer.weight
    for name in (name for name in adapters if name in layer.trainable_tokens_delta):
        rows = send(torch.tensor(layer.token_indices[name]), table.device)
        table = table.index_copy(0, rows, layer.trainable_tokens_delta[name].to(table))
    return table
