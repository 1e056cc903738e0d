"""From the values of a batch's records to the training loss of each source, and to one line for each record."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_llm.core.module.metrics import ByRecord, Sums, per_target, with_count
from lightning_llm.data.skipping import as_fields
from lightning_llm.data.stream import Piece
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.batch_info import BatchInfo

Line = dict[str, Any]
"""A record's `file`, `line`, `tokens` and `loss`, and the task's own values."""
# Read with a step's sums, under names that no task would give one of its own.
_OF_SOURCE = " of source "


def sums_by_source(sums: ByRecord, info: BatchInfo, pieces: Sequence[Piece]) -> Sums:
    """For the first value of the records. Every rank gives the same names, whichever sources its batch holds."""
    labels = list(info.step.stats) if info.step else []
    if len(labels) < 2:
        return {}
    (name, values), *_ = (of_records := sums.of_records()).items()
    values = values.detach().float()
    counts = torch.as_tensor(of_records.get("targets", ~values.isnan()))
    both = torch.stack([values.nan_to_num(0, math.inf, -math.inf), send(counts, values.device).float()], 1)
    owners = [labels.index(piece.source) for piece in pieces]
    totals = both.new_zeros(len(labels), 2)
    if len(owners) == len(both):
        totals.index_add_(0, send(torch.tensor(owners), both.device), both)
    pairs = (with_count(f"{label}/{name}", *own) for label, own in zip(labels, totals, strict=True))
    return {_OF_SOURCE + key: value for pair in pairs for key, value in pair.items()}


def split_by_source(totals: Mapping[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """A step's totals without those of `sums_by_source`, and the metrics that those give."""
    ours = {name.removeprefix(_OF_SOURCE): total for name, total in totals.items() if name.startswith(_OF_SOURCE)}
    others = {name: total for name, total in totals.items() if not name.startswith(_OF_SOURCE)}
    return others, per_target(ours | {"targets": 1}, "train")


class Scored:
    """A micro-batch's pieces of records, with their means. It is no list, which Lightning would look through."""

    def __init__(self, sums: Sums, info: BatchInfo) -> None:
        if isinstance(sums, ByRecord):
            values = {name: own.tolist() if isinstance(own, Tensor) else own for name, own in sums.of_records().items()}
            rows = [dict(zip(values, row, strict=False)) for row in zip(*values.values(), strict=False)]
            rows = [row | {"loss": row["loss"] / (row.get("targets", 1) or math.nan)} for row in rows]
        else:
            totals = {name: float(value) for name, value in sums.items()}
            rows = [{name[1:]: mean for name, mean in per_target(totals, "").items()} | {"targets": totals["targets"]}]
        self.pieces = list(zip(info.micro_batch.pieces, rows, strict=False))


def lines_of(batches: Iterable[Scored]) -> list[Line]:
    """In the order of the files. A record that became several sequences gets the mean over all of their targets."""
    in_order = sorted((each for batch in batches for each in batch.pieces), key=lambda each: each[0].record)
    lines = []
    for (_, origin), group in groupby(in_order, lambda each: (each[0].source, each[0].origins[0])):
        pieces, rows = zip(*group, strict=True)
        lines.append(as_fields(*origin) | {"tokens": sum(each.length for each in pieces), "loss": None} | _merged(rows))
    return lines


def _merged(rows: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    """What is not a finite number is None, which JSON can hold."""
    merged, counted = dict(rows[0]), [(row, count) for row in rows if (count := row.get("targets", 1))]
    targets = int(sum(count for _, count in counted))
    if len(rows) > 1 and counted:
        names = [name for name, value in merged.items() if isinstance(value, float)]
        merged |= {name: sum(row[name] * count for row, count in counted) / targets for name in names}
    merged |= {"targets": targets} if "targets" in merged else {}
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in merged.items()}
