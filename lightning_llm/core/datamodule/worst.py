"""The micro-batch that takes the most memory: as full as the packer allows, with every token a label."""

from bisect import bisect_left
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import UNHASHED, Columns, Dropped
from lightning_llm.data.planning.packing import Packer
from lightning_llm.runtime.batch_info import BatchInfo

_IDS = "input_ids"
_SHORTEST = 4


class Limits(NamedTuple):
    """A DataModule's settings of these names. `longest` is the size of its largest record, where that is known."""

    measure: Callable[[Columns], tuple[int, int] | Dropped]
    packer: Packer
    max_length: int
    batch_tokens: int
    batches_at_once: int
    longest: int | None = None


class WorstBatch:
    """Makes batches for a trial from a real record. `first` is the info of the run's first micro-batch."""

    def __init__(
        self,
        example: Columns,
        limits: Limits,
        stretches: bool,
        collate: Callable[[list[Columns]], Batch],
        first: BatchInfo,
    ) -> None:
        self._example, self._limits, self._stretches, self._collate = example, limits, stretches, collate
        self._longest = int(first.micro_batch.window.lengths.max()) if first.step and first.step.all_counted else None
        self._first = copy(first)
        self._first.micro_batch = first.micro_batch.released()

    def of_data(self) -> Batch:
        """If the first window holds all of the data, no record is longer than its longest."""
        return self._made(self._limits._replace(longest=self._longest))

    def of_settings(self, batch_tokens: int | None = None) -> Batch:
        """Whatever the data holds. `batch_tokens` is one of the `smaller_budgets`, in place of the DataModule's."""
        packer: Any = self._limits.packer
        if batch_tokens is None:
            return self._made(self._limits)
        return self._made(
            self._limits._replace(packer=replace(packer, batch_tokens=batch_tokens), batch_tokens=batch_tokens)
        )

    def smaller_budgets(self) -> list[int]:
        """Halves of `batch_tokens` that still hold the largest record, if the packer has that field."""
        limits = self._limits
        if "batch_tokens" not in getattr(limits.packer, "__dataclass_fields__", ()):
            return []
        least = max(_size(worst_records(self._example, limits, self._stretches)[0], limits), limits.max_length)
        return [limits.batch_tokens >> times for times in range(1, (limits.batch_tokens // least).bit_length())]

    def _made(self, limits: Limits) -> Batch:
        records, info = worst_records(self._example, limits, self._stretches), copy(self._first)
        info.records = info.pieces = len(records)
        info.is_trial, info.ends_step = True, False
        batch = self._collate(records)
        info.ahead = [batch] * (limits.batches_at_once - 1)
        return batch | {"batch_info": info}


def worst_records(example: Columns, limits: Limits, stretches: bool) -> list[Columns]:
    """An `example` that `stretches` to no other length is only repeated."""
    stretches = stretches and any(name.endswith(_IDS) for name in example)
    length = stretches and _longest(limits.max_length, lambda n: _is_allowed(stretched(example, n), limits))
    longest = stretched(example, length) if length else example
    most = limits.batch_tokens // max(_size(longest, limits), 1) + 1
    full = [longest] * max(bisect_left(range(1, most + 1), True, key=lambda n: not _fit([longest] * n, limits)), 1)
    if not length or len(full) * _size(longest, limits) >= limits.batch_tokens:
        return full
    # One more record may use what is left of the budget, if all but the first are shorter.
    rest = _longest(length, lambda n: _fit([longest, *[stretched(example, n)] * len(full)], limits))
    return [longest, *[stretched(example, rest)] * len(full)] if rest else full


def stretched(record: Columns, length: int) -> Columns:
    """Each sequence of the record, and all that it has one of for each token, repeated or cut to `length`."""
    columns = dict(record)
    for prefix in (name.removesuffix(_IDS) for name in record if name.endswith(_IDS)):
        tokens = len(record[prefix + _IDS])
        own = (name for name, values in record.items() if name.startswith(prefix) and len(values) == tokens)
        columns |= {name: np.resize(record[name], length) for name in own if name != UNHASHED}
        if prefix + "labels" in record:
            columns[prefix + "labels"] = columns[prefix + _IDS].astype(np.int64)
    return columns


def _longest(most: int, holds: Callable[[int], bool]) -> int:
    """The greatest length up to `most` that holds, as all below it do. 0 if there is none."""
    lengths = range(min(_SHORTEST, most), most + 1)
    count = bisect_left(lengths, True, key=lambda length: not holds(length))
    return lengths[count - 1] if count else 0


def _is_allowed(record: Columns, limits: Limits) -> bool:
    measured = limits.measure(record)
    return not isinstance(measured, Dropped) and measured[0] <= (limits.longest or measured[0])


def _size(record: Columns, limits: Limits) -> int:
    return _measured(record, limits)[0]


def _measured(record: Columns, limits: Limits) -> tuple[int, int]:
    measured = limits.measure(record)
    return (limits.batch_tokens, 1) if isinstance(measured, Dropped) else (measured[0], max(measured[1], 1))


def _fit(records: list[Columns], limits: Limits) -> bool:
    """Whether the records make one micro-batch."""
    distinct = {id(record): record for record in records}
    sizes = {key: _measured(record, limits) for key, record in distinct.items()}
    lengths, targets = np.array([sizes[id(record)] for record in records]).T
    return len(limits.packer.for_evaluation().pack(lengths, targets, None).edges) == 2
