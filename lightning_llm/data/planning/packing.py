"""Ways to lay a window's records out in micro-batches. They see lengths only."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from lightning_llm.data.hashing import Ints, permutation
from lightning_llm.errors import UserError, require_positive


class RecordSlice(NamedTuple):
    """A stretch of one record."""

    record: int
    start: int
    stop: int


@dataclass(frozen=True)
class Concatenation:
    """The records end to end in `order`, and the units cut from that line: whole records, or blocks."""

    order: Ints
    offsets: Ints
    """Where each record of `order` starts on the line, and where the last one ends."""
    starts: Ints
    stops: Ints

    def spans(self, unit: int) -> list[RecordSlice]:
        start, stop = int(self.starts[unit]), int(self.stops[unit])
        first, last = self.offsets.searchsorted([start + 1, stop]).tolist()
        offsets = self.offsets[first - 1 : last + 1].tolist()
        return [
            RecordSlice(record, max(start - begin, 0), min(stop, end) - begin)
            for record, begin, end in zip(self.order[first - 1 : last].tolist(), offsets, offsets[1:], strict=False)
        ]

    def spans_of_units(self, first: int, stop: int) -> list[list[RecordSlice]]:
        return list(map(self.spans, range(first, stop)))


@dataclass(frozen=True)
class Layout(Concatenation):
    """A unit is never divided between micro-batches. Micro-batch i holds units `edges[i]` to `edges[i + 1]`."""

    targets: Ints
    edges: Ints


class Packer(Protocol):
    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        """Lay out at least one record, in file order if there is no seed. Only the last micro-batch may be small."""

    def for_evaluation(self) -> "Packer":
        """The same, but with every target counted once."""


@dataclass(frozen=True)
class WholeRecords:
    """Fills each micro-batch with the next records that fit. Rows are not padded, so a gap costs nothing."""

    batch_tokens: int

    def __post_init__(self) -> None:
        require_positive(batch_tokens=self.batch_tokens)

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        order, offsets = line_up(lengths, seed)
        return Layout(order, offsets, offsets[:-1], offsets[1:], targets[order], next_fit(offsets, self.batch_tokens))

    def for_evaluation(self) -> Packer:
        return self


def default_budget(batch_tokens: int | None, max_length: int) -> int:
    return max(4096, max_length) if batch_tokens is None else batch_tokens


def require_room(max_length: int, batch_tokens: int) -> None:
    if batch_tokens < max_length:
        raise UserError(
            f"batch_tokens is {batch_tokens}, too few for one sequence of max_length ({max_length}). "
            "Raise batch_tokens or lower max_length."
        )


def next_fit(offsets: Ints, capacity: int) -> Ints:
    """The edges of runs of items that each hold as many as fit, and at least one."""
    reach = np.searchsorted(offsets, offsets[:-1] + capacity, side="right") - 1
    edges = [0]
    while edges[-1] < len(reach):
        edges.append(max(int(reach[edges[-1]]), edges[-1] + 1))
    return np.array(edges)


def line_up(lengths: Ints, seed: int | None) -> tuple[Ints, Ints]:
    """The records in a seeded order, and their offsets when they lie end to end in it."""
    order = permutation(len(lengths), seed, "records")
    return order, np.concatenate([[0], np.cumsum(lengths[order])])
