"""Metrics as sums and a count. Means of means would depend on how the data fell to ranks and batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from lightning import Trainer
from torch import Tensor

from lightning_llm.modeling.transfer import send

Sums = dict[str, Tensor | float]
"""What `compute_loss` gives: `loss` and any other metric, each summed over the targets of a micro-batch."""

_COUNT = "count of "
_BY_RECORD = "splits_by_record"
_Method = TypeVar("_Method", bound=Callable[..., Any])


class ByRecord(dict[str, Tensor | float]):
    """Sums that can also give one value for each record of the batch, by name.

    A record's `loss` is summed over its `targets`, if those are given. The first value is logged for each source.
    """

    def __init__(self, sums: Mapping[str, Tensor | float], of_records: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(sums)
        self.of_records = of_records


def by_record(compute_loss: _Method) -> _Method:
    """Marks a `compute_loss` that returns `ByRecord`. An override of it may change the loss, and so loses the mark."""
    vars(compute_loss)[_BY_RECORD] = True
    return compute_loss


def splits_by_record(module: Any) -> bool:
    return getattr(getattr(module, "compute_loss", None), _BY_RECORD, False)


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
    return with_count(name, values.nansum(), (~values.isnan()).sum() if count is None else count)


def with_count(name: str, total: Tensor | float, count: Tensor | float) -> Sums:
    return {name: total, _COUNT + name: count}


def per_target(totals: Mapping[str, float], prefix: str) -> dict[str, float]:
    """A metric with a count of its own is NaN where nothing was counted."""
    targets = max(totals["targets"], 1)
    return {
        f"{prefix}/{name}": total / (totals.get(_COUNT + name, targets) or math.nan)
        for name, total in totals.items()
        if name not in ("targets", "tokens") and not name.startswith(_COUNT)
    }
