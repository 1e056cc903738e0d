"""Under ZeRO-3 and FSDP a forward pass gathers weights from all ranks, so all must make the same passes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed, nn

T = TypeVar("T")

_MARK = "_sharded_from"


class _Source(NamedTuple):
    whole: nn.Module
    device: torch.device


def mark_sharded(model: nn.Module, whole: nn.Module, device: torch.device) -> None:
    """`whole` is the same model in host memory. Only the first rank's need have weights."""
    for part, whole_part in zip(model.modules(), whole.modules(), strict=True):
        vars(part)[_MARK] = _Source(whole_part, device)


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
    if not is_sharded(model):
        return count
    counts = torch.tensor(count, device=vars(model)[_MARK].device)
    distributed.all_reduce(counts, distributed.ReduceOp.MAX)
    return int(counts)


def on_whole(model: nn.Module, examine: Callable[[Any], T]) -> T:
    """What `examine` makes of the model. For a sharded one, the first rank examines its host copy and tells the rest.

    That copy has the weights of the start, or of the last export.
    """
    if not is_sharded(model):
        return examine(model)
    found: list[Any] = [examine(vars(model)[_MARK].whole) if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(found)
    result: T = found[0]
    return result
