"""Metrics as sums and a count. Means of means would depend on how the data fell to ranks and batches."""

import math
from collections.abc import Mapping, Sequence

import torch
from lightning import Trainer
from torch import Tensor

from lightning_llm.modeling.transfer import send

Sums = dict[str, Tensor | float]
"""What `compute_loss` gives: `loss` and any other metric, each summed over the targets of a micro-batch."""

_COUNT = "count of "


class Totals:
    """Adds up `Sums` on the device, so that a micro-batch does not wait for it."""

    def __init__(self) -> None:
        self.totals: Sums = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):
                value = value.detach().to(_widest(value.device))
            self.totals[name] = self.totals.get(name, 0) + value

    def over_ranks(self, trainer: Trainer) -> dict[str, float]:
        """The totals of all ranks, each of which must have added the same names."""
        return summed_over_ranks(trainer, self.totals)[0]


def summed_over_ranks(
    trainer: Trainer, named: Mapping[str, Tensor | float], others: Sequence[float] = ()
) -> tuple[dict[str, float], list[float]]:
    """With one collective, and one read of the device."""
    device, names = trainer.strategy.root_device, sorted(named)
    values = [named[name] for name in names]
    there = {place: value for place, value in enumerate(values) if isinstance(value, Tensor) and not value.is_cpu}
    here = [0.0 if place in there else float(value) for place, value in enumerate(values)]
    own = send(torch.tensor([*here, *others], dtype=_widest(device)), device)
    if there:
        stacked = torch.stack([value.reshape(()).to(own.dtype) for value in there.values()])
        own.index_copy_(0, send(torch.tensor(list(there)), device), stacked)
    totals = (trainer.strategy.reduce(own, reduce_op="sum") if trainer.world_size > 1 else own).tolist()
    return dict(zip(names, totals, strict=False)), totals[len(names) :]


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def mean_of(name: str, values: Tensor, count: int | None = None) -> Sums:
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
