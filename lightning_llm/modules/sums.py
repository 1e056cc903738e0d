"""Metrics as sums and a count. Means of means would depend on how the data fell to ranks and batches."""

import math
from collections.abc import Mapping

import torch
from lightning import Trainer
from torch import Tensor

_COUNT = "count of "


class Sums:
    """Adds up on the device, so that a micro-batch does not wait for it."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor | float] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):
                value = value.detach().to(torch.float32 if value.is_mps else torch.float64)
            self._totals[name] = self._totals.get(name, 0) + value

    def over_ranks(self, trainer: Trainer) -> dict[str, float]:
        """The totals of all ranks, each of which must have added the same names."""
        names = sorted(self._totals)
        totals = [float(self._totals[name]) for name in names]
        if trainer.world_size > 1:
            own = torch.tensor(totals, dtype=torch.float64, device=trainer.strategy.root_device)
            totals = trainer.strategy.reduce(own, reduce_op="sum").tolist()
        return dict(zip(names, totals, strict=True))


def mean_of(name: str, values: Tensor, count: int | None = None) -> dict[str, Tensor | float]:
    """The sums of a metric whose mean is over its own values, or `count`, and not over targets. NaN is no value."""
    return {name: values.nansum(), _COUNT + name: (~values.isnan()).sum() if count is None else count}


def per_target(totals: Mapping[str, float], prefix: str) -> dict[str, float]:
    """A metric with a count of its own is NaN where nothing was counted."""
    targets = max(totals["targets"], 1)
    return {
        f"{prefix}/{name}": total / (totals.get(_COUNT + name, targets) or math.nan)
        for name, total in totals.items()
        if name not in ("targets", "tokens") and not name.startswith(_COUNT)
    }
