"""Under ZeRO-3 and FSDP a forward pass gathers weights from all ranks, so all must make the same passes."""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed, nn

from lightning_llm.modeling.loading.offload import release

T = TypeVar("T")

FirstRank = Callable[[Callable[[], Any]], Any]
"""Does a piece of work on the first rank, while the others wait for it."""

_MARK = "lightning_llm_sharded_from"


class _Sharding(NamedTuple):
    whole: nn.Module
    device: torch.device
    on_first_rank: FirstRank


def mark_sharded(model: nn.Module, whole: nn.Module, device: torch.device, on_first_rank: FirstRank) -> None:
    """Note that `model` is a sharded copy of `whole`, which is on the host and has weights on the first rank."""
    for part, whole_part in zip(model.modules(), whole.modules(), strict=True):
        vars(part)[_MARK] = _Sharding(whole_part, device, on_first_rank)


def is_sharded(model: nn.Module) -> bool:
    return _MARK in vars(model)


def layerdrop_setting(model: nn.Module) -> str | None:
    """The name of a setting by which some part of the model skips layers at random, if there is one."""
    # Some parts copy the setting from their config, and some read it there.
    configs = [part.config for part in model.modules() if hasattr(getattr(part, "config", None), "__dict__")]
    holders = [vars(holder) for holder in (*configs, *model.modules())]
    return next((name for own in holders for name in own if name.endswith("layerdrop") and own[name]), None)


def most(model: nn.Module, count: int) -> int:
    """How many passes this rank must make, if it needs `count`. For a sharded model, every rank has to ask."""
    return most_of_each(model, [count])[0]


def most_of_each(model: nn.Module, counts: list[int]) -> list[int]:
    """`most` for several counts, in one collective."""
    if not is_sharded(model):
        return counts
    largest = torch.tensor(counts, device=vars(model)[_MARK].device)
    distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    return largest.tolist()


def on_whole(model: nn.Module, examine: Callable[[Any], T]) -> T:
    """What `examine` makes of the model. For a sharded one, the first rank examines a stand-in and tells the rest.

    The stand-in is on the device. It has every layer, but the weights of only the first of each kind, as they were at
    the start or at the last export.
    """
    if not is_sharded(model):
        return examine(model)
    whole, device, on_first_rank = vars(model)[_MARK]
    found: list[Any] = [on_first_rank(lambda: examine(_stand_in(whole, device)))]
    distributed.broadcast_object_list(found)
    result: T = found[0]
    return result


def _stand_in(whole: nn.Module, device: torch.device) -> nn.Module:
    """A small copy of `whole`, in which the like weights of all layers and experts are one and the same."""
    by_kind: dict[object, nn.Parameter] = {}
    shared: dict[int, Any] = {}
    for name, weight in whole.named_parameters():
        if (kind := (re.sub(r"\.\d+\.", ".", name), weight.shape, weight.dtype)) not in by_kind:
            by_kind[kind] = nn.Parameter(weight.detach().to(device, copy=True), weight.requires_grad)
            release(weight)
        shared[id(weight)] = by_kind[kind]
    return deepcopy(whole, shared).to(device)
