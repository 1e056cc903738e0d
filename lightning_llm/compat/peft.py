"""peft's layers: LoRA's, and that for a table of which a few tokens' rows train, as they do for new tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Send = Callable[[Tensor, torch.device], Tensor]


def trains_rows(module: nn.Module) -> bool:
    """Whether `module` is such a layer. It is known by name, since peft need not be installed."""
    return type(module).__name__ == "TrainableTokensLayer"


def is_plain_lora(module: Any) -> bool:
    """Whether `module` is a linear layer with one LoRA that only adds its product. DoRA also rescales the result."""
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
    if not is_lora or module.lora_variant or module.merged or module.disable_adapters:
        return False
    return len(module.lora_A) == 1 and all(name in module.active_adapters for name in module.lora_A)


def active_part(module: Any) -> Any:
    """The layer that computes for `module`, if that is a wrapper for trained rows or for one of `modules_to_save`."""
    if hasattr(module, "modules_to_save") and not module.disable_adapters:
        return next((module.modules_to_save[name] for name in module.active_adapters), module.original_module)
    return getattr(module, "token_adapter", module)


def lora_factors(layer: Any, inputs: Tensor, dropout: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two factors of what a plain LoRA adds to the product of its base layer, and the bias of both together."""
    ((name, down),) = layer.lora_A.items()
    up, scale, bias = layer.lora_B[name], layer.scaling[name], layer.base_layer.bias
    inputs = inputs.to(down.weight.dtype)
    states = functional.linear(layer.lora_dropout[name](inputs) if dropout else inputs, down.weight) * scale
    return states, up.weight, bias if up.bias is None else up.bias * scale + (0 if bias is None else bias)


def rows_of(layer: Any, adapters: Sequence[str]) -> tuple[list[int], list[Tensor]]:
    """The numbers of the rows that train, and each adapter's values for its own."""
    names = [name for name in adapters if name in layer.trainable_tokens_delta]
    return [row for name in names for row in layer.token_indices[name]], [
        layer.trainable_tokens_delta[n] for n in names
    ]


def with_trained_rows(layer: Any, adapters: Sequence[str], send: Send) -> Tensor:
    """The layer's whole table. `send` copies the rows' numbers to the device."""
    table: Tensor = layer.base_layer.weight
    rows, values = rows_of(layer, adapters)
    return table.index_copy(0, send(torch.tensor(rows), table.device), torch.cat(values).to(table)) if rows else table


def follow_base_layers(model: nn.Module) -> None:
    """Make each adapter merge as it would had it been put on the layer that it now holds, which was quantised."""
    for layer in (layer for layer in model.modules() if hasattr(layer, "lora_A")):
        if type(layer).__module__ == "peft.tuners.lora.bnb":
            layer.__class__ = import_module("peft.tuners.lora").Linear
        if type(layer.base_layer).__name__ == "Conv1D":
            vars(layer)["fan_in_fan_out"] = True


def merging_override(layer: nn.Module, send: Send) -> tuple[object, str, Any]:
    """For `overridden`: replaces peft's own way to the whole table, which waits for the device in every pass."""
    return layer, "get_merged_weights", partial(with_trained_rows, layer, send=send)
