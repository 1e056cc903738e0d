"""Sending a model from the first rank's host to all devices, so that none holds more than a layer whole."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import distributed, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations
from transformers import PreTrainedModel

from lightning_llm.modeling.loading.layers import layers_of
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.offload import release


class _WithoutWeights(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, nn.Parameter):
            return _empty_weight, (tuple(value.shape), value.dtype, value.requires_grad)
        if isinstance(value, nn.Module) and is_parametrized(value):
            return _parametrized, (type_before_parametrizations(value), vars(value))
        return super().reducer_override(value)


def _parametrized(kind: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    """torch refuses to pickle a module that computes its weight, as one of wav2vec2's convolutions does."""

    def computed(name: str, module: Any) -> Any:
        return module.parametrizations[name]()

    module = kind.__new__(kind)
    vars(module).update(state)
    names: Any = module.parametrizations
    module.__class__ = type(kind.__name__, (kind,), {name: property(partial(computed, name)) for name in names})
    return module


def _empty_weight(shape: tuple[int, ...], dtype: torch.dtype, trains: bool) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trains)


def skeleton(value: object) -> Any:
    """A copy of the first rank's `value`, on every rank, whose weights have shapes and ties but take no memory."""
    packed = io.BytesIO()
    if distributed.get_rank() == 0:
        _WithoutWeights(packed).dump(value)
    sent = [packed.getvalue()]
    distributed.broadcast_object_list(sent)
    return pickle.loads(sent[0])


def fill(
    copy: nn.Module,
    whole: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    shard: Callable[[nn.Module, bool], None] | None = None,
) -> None:
    """Give the skeleton `copy` the weights of the first rank's `whole`, in `dtype` if there is one.

    `shard` is called with each layer as soon as it has arrived, and last with the model and True.
    """
    sources = dict(zip(map(id, copy.parameters()), whole.parameters(), strict=True))
    for buffer in copy.buffers():
        buffer.data = buffer.data.to(device)
    root = base_of(copy)
    _introduce(root)
    for unit in [*layers_of(root), root]:
        for weight in (weight for weight in unit.parameters() if weight.is_meta):
            own = dtype if dtype is not None and weight.is_floating_point() else weight.dtype
            arrived = torch.empty(weight.shape, dtype=own, device=device)
            if distributed.get_rank() == 0:
                arrived.copy_(sources[id(weight)].detach())
                release(sources[id(weight)])
            distributed.broadcast(arrived, 0)
            torch.utils.swap_tensors(weight, nn.Parameter(arrived, weight.requires_grad))
        if shard is not None:
            shard(unit, unit is root)


def _introduce(model: nn.Module) -> None:
    """Construct the model's class once. Only then does transformers learn its outputs, such as a router's."""
    if isinstance(model, PreTrainedModel):
        # A class that needs more arguments was given as an object, which every rank has constructed.
        with torch.device("meta"), suppress(TypeError):
            type(model)(deepcopy(model.config))
