"""Documents in micro-batches that are full, with no document cut that fits (Ding et al. 2024, arXiv 2404.10830)."""

from bisect import bisect_left, insort
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lightning_llm.data.hashing import Ints, permutation
from lightning_llm.data.planning.packing import Layout, Packer, RecordSlice, next_fit, require_room
from lightning_llm.errors import UserError, require_positive

_FULL_ENOUGH = 0.997


@dataclass(frozen=True)
class Pieces(Layout):
    """A line of pieces of records. Unit i is pieces `units[i]` to `units[i + 1]`."""

    skipped: Ints
    """Where each piece starts in its record."""
    units: Ints

    @classmethod
    def of(cls, layout: Layout) -> "Pieces":
        """The same units in the same micro-batches."""
        if isinstance(layout, Pieces):
            return layout
        if np.array_equal(layout.starts, layout.offsets[:-1]) and np.array_equal(layout.stops, layout.offsets[1:]):
            return cls(**vars(layout), skipped=np.zeros_like(layout.order), units=np.arange(len(layout.offsets)))
        spans = [layout.spans(unit) for unit in range(len(layout.starts))]
        records, skipped, stops = np.array([span for unit in spans for span in unit]).T
        offsets, units = (np.concatenate([[0], np.cumsum(sizes)]) for sizes in (stops - skipped, list(map(len, spans))))
        return cls(
            records, offsets, offsets[units[:-1]], offsets[units[1:]], layout.targets, layout.edges, skipped, units
        )

    def spans(self, unit: int) -> list[RecordSlice]:
        return self.spans_of_units(unit, unit + 1)[0]

    def spans_of_units(self, first: int, stop: int) -> list[list[RecordSlice]]:
        edges = self.units[first : stop + 1].tolist()
        begin, end = edges[0], edges[-1]
        starts = self.skipped[begin:end]
        stops = starts + self.offsets[begin + 1 : end + 1] - self.offsets[begin:end]
        spans = list(map(RecordSlice, self.order[begin:end].tolist(), starts.tolist(), stops.tolist()))
        return [spans[a - begin : b - begin] for a, b in pairwise(edges)]


@dataclass(frozen=True)
class WholeDocuments:
    """Cuts a document only if it is longer than `max_length`, into pieces that start `stride` tokens apart.

    With `isolate_documents` each piece is a sequence. Without, the pieces of a block of `max_length` are one. Every
    token is a target but the first of a sequence. Without a seed the pieces stay in file order, and leave gaps.
    """

    max_length: int
    batch_tokens: int
    stride: int | None
    isolate_documents: bool

    def __post_init__(self) -> None:
        require_positive(max_length=self.max_length, batch_tokens=self.batch_tokens, stride=self.stride)
        if self.max_length < 2:
            raise UserError("max_length is 1, which leaves nothing to predict. It must be at least 2.")
        require_room(self.max_length, self.batch_tokens)
        if self.stride is not None and self.stride > self.max_length:
            raise UserError(f"stride is {self.stride}, above max_length ({self.max_length}), which would skip text.")

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        records, skipped, sizes = self._cut(lengths)
        order, blocks, batches = self._in_file_order(sizes) if seed is None else self._by_best_fit(sizes, seed)
        offsets = np.concatenate([[0], np.cumsum(sizes[order])])
        units, edges = (np.arange(len(order) + 1), blocks[batches]) if self.isolate_documents else (blocks, batches)
        starts, stops = offsets[units[:-1]], offsets[units[1:]]
        return Pieces(records[order], offsets, starts, stops, stops - starts - 1, edges, skipped[order], units)

    def for_evaluation(self) -> Packer:
        return replace(self, stride=None)

    def _cut(self, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        """Each piece's record, its start in that, and its size."""
        stride = self.stride or self.max_length
        counts = 1 + np.maximum(0, -(-(lengths - self.max_length) // stride))
        records = np.repeat(np.arange(len(lengths)), counts)
        skipped = (np.arange(len(records)) - np.repeat(np.cumsum(counts) - counts, counts)) * stride
        return records, skipped, np.minimum(lengths[records] - skipped, self.max_length)

    def _in_file_order(self, sizes: Ints) -> tuple[Ints, Ints, Ints]:
        """The order of the pieces, the edges of blocks among them, and the edges of micro-batches among those."""
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        blocks = np.arange(len(sizes) + 1) if self.isolate_documents else next_fit(offsets, self.max_length)
        return np.arange(len(sizes)), blocks, next_fit(offsets[blocks], self.batch_tokens)

    def _by_best_fit(self, sizes: Ints, seed: int) -> tuple[Ints, Ints, Ints]:
        """As `_in_file_order`. Best fit puts pieces of like size together, so a micro-batch is of several blocks."""
        shuffled = permutation(len(sizes), seed, "pieces")
        sizes, in_a_batch = sizes[shuffled], self.batch_tokens // self.max_length
        blocks = best_fit(sizes, self.batch_tokens // in_a_batch if self.isolate_documents else self.max_length)
        # Documents of like length may not fill blocks, but a row has no edge between its blocks.
        if self.isolate_documents and in_a_batch > 1 and self._fill(sizes, blocks, in_a_batch) < _FULL_ENOUGH:
            rows = best_fit(sizes, self.batch_tokens)
            if self._fill(sizes, rows, 1) > self._fill(sizes, blocks, in_a_batch):
                blocks, in_a_batch = rows, 1
        places = _emptiest_last(np.bincount(blocks, sizes), in_a_batch, seed)[blocks]
        edges = np.concatenate([[0], np.cumsum(np.bincount(places))])
        batches = np.append(np.arange(0, len(edges) - 1, in_a_batch), len(edges) - 1)
        return shuffled[np.argsort(places, kind="stable")], edges, batches

    def _fill(self, sizes: Ints, blocks: Ints, in_a_batch: int) -> float:
        """The share of the budget that all micro-batches but the last use."""
        used = np.sort(np.bincount(blocks, sizes))
        used = used[(len(used) - 1) % in_a_batch + 1 :]
        return float(used.mean()) * in_a_batch / self.batch_tokens if len(used) else 1.0


def best_fit(sizes: Ints, capacity: int) -> Ints:
    """Each item's bin, when the largest go first and each into the fullest bin that has room for it.

    Items of one size go into bins of one room together, so the time follows the number of sizes, not of items.
    """
    order = np.argsort(-sizes, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(sizes[order])) + 1).tolist(), len(sizes)]
    result, bins = np.empty_like(sizes), _Bins(capacity)
    for start, stop in pairwise(edges):
        size, items = sizes.item(order[start]), order[start:stop]
        while len(items):
            room, found = bins.take(size, len(items))
            each = room // size
            placed, items = items[: len(found) * each], items[len(found) * each :]
            result[placed] = found[np.arange(len(placed)) // each]
            filled, rest = divmod(len(placed), each)
            bins.put(room - each * size, found[:filled])
            bins.put(room - rest * size, found[filled : filled + 1])
            bins.put(room, found[filled + 1 :])
    return result


class _Bins:
    """The bins that have room left, by how much."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._rooms: list[int] = []
        self._by_room: dict[int, list[Ints]] = {}

    def take(self, size: int, count: int) -> tuple[int, Ints]:
        """The least room that holds `size`, and bins that have it. If there are none: new ones for `count` items."""
        if (index := bisect_left(self._rooms, size)) == len(self._rooms):
            first, self._count = self._count, self._count - (-count // (self._capacity // size))
            return self._capacity, np.arange(first, self._count)
        room = self._rooms[index]
        found = self._by_room[room].pop()
        if not self._by_room[room]:
            del self._by_room[room], self._rooms[index]
        return room, found

    def put(self, room: int, bins: Ints) -> None:
        if room and len(bins):
            if room not in self._by_room:
                insort(self._rooms, room)
            self._by_room.setdefault(room, []).append(bins)


def _emptiest_last(used: Ints, in_a_batch: int, seed: int) -> Ints:
    """Each block's place in a shuffle, but for those of the last micro-batch, which may join the next window."""
    order = permutation(len(used), seed, "blocks")
    last = np.argsort(used[order], kind="stable")[: (len(used) - 1) % in_a_batch + 1]
    return np.argsort(np.concatenate([np.delete(order, last), order[last]]))
