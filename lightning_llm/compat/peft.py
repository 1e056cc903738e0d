"""peft's layer for a table of which a few tokens' rows train, as they do for an adapter's new tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Send = Callable[[Tensor, torch.device], Tensor]


def trains_rows(module: nn.Module) -> bool:
    """Whether `module` is such a layer. It is known by name, since peft need not be installed."""
    return type(module).__name__ == "TrainableTokensLayer"


def with_trained_rows(layer: Any, adapters: Sequence[str], send: Send) -> Tensor:
    """The layer's whole table. `send` copies the rows' numbers to the device."""
    table: Tensor = layer.base_layer.weight
    for name in (name for name in adapters if name in layer.trainable_tokens_delta):
        rows = send(torch.tensor(layer.token_indices[name]), table.device)
        table = table.index_copy(0, rows, layer.trainable_tokens_delta[name].to(table))
    return table


def merging_override(layer: nn.Module, send: Send) -> tuple[object, str, Any]:
    """For `overridden`: replaces peft's own way to the whole table, which waits for the device in every pass."""
    return layer, "get_merged_weights", partial(with_trained_rows, layer, send=send)
