"""Under ZeRO-3 and FSDP a forward pass gathers weights from all ranks, so all must make the same passes."""

import torch
from torch import nn

_MARK = "_sharded_on"


def mark_sharded(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        vars(module)[_MARK] = device


def is_sharded(model: nn.Module) -> bool:
    return _MARK in vars(model)


def most(model: nn.Module, count: int) -> int:
    """How many passes this rank must make, if it needs `count`. For a sharded model, every rank has to ask."""
    if not is_sharded(model):
        return count
    counts = torch.tensor(count, device=vars(model)[_MARK])
    torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MAX)
    return int(counts)
