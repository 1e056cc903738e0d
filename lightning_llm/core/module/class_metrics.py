"""A classifier's metrics, from sums that add up over batches and ranks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_llm.core.module.metrics import Sums

# No task would give one of its own sums such a name.
_MARK = " of labels "
_MOMENTS = ("x", "y", "xx", "yy", "xy")


def f1_sums(predicted: Tensor, actual: Tensor) -> Sums:
    """From flags [records, labels]. It reads the device, and so suits an evaluation."""
    hits, uses = torch.stack([(predicted & actual).sum(0), predicted.sum(0) + actual.sum(0)]).tolist()
    named = {"hits": hits, "uses": uses}
    return {f"{_MARK}{name} {label}": count for name, counts in named.items() for label, count in enumerate(counts)}


def pearson_sums(predicted: Tensor, actual: Tensor) -> Sums:
    """From numbers [records, outputs], with 0 for a record that does not count."""
    x, y = predicted.detach().cpu().double(), actual.cpu().double()
    moments = zip(_MOMENTS, torch.stack([x, y, x * x, y * y, x * y]).sum(1).tolist(), strict=True)
    return {f"{_MARK}{name} {output}": total for name, totals in moments for output, total in enumerate(totals)}


def split_class_metrics(totals: Mapping[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """The totals without these sums, and the `macro_f1` or the `pearson` that they give.

    A label that is neither given nor predicted has no F1, and is left out of the mean.
    """
    others = {name: total for name, total in totals.items() if not name.startswith(_MARK)}

    def each(*names: str) -> list[list[float]]:
        count = (len(totals) - len(others)) // len(names) if f"{_MARK}{names[0]} 0" in totals else 0
        return [[totals[f"{_MARK}{name} {label}"] for name in names] for label in range(count)]

    scores = {
        "macro_f1": [2 * hits / uses for hits, uses in each("hits", "uses") if uses],
        "pearson": [_pearson(totals["targets"], *moments) for moments in each(*_MOMENTS)],
    }
    return others, {name: sum(values) / len(values) for name, values in scores.items() if values}


def _pearson(count: float, x: float, y: float, xx: float, yy: float, xy: float) -> float:
    spreads = (count * xx - x * x) * (count * yy - y * y)
    return (count * xy - x * y) / math.sqrt(spreads) if spreads > 0 else math.nan
