"""Micro-batches that are padded to their longest record, for inputs that cannot lie end to end."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_llm.data.hashing import Ints, derive_seed, scramble
from lightning_llm.data.planning.packing import Layout, Packer

# Lengths are sorted with up to 1% of noise: batches differ between epochs, for about 0.15% more padding.
_NOISE, _SCALE = 1_000, 100_000


@dataclass(frozen=True)
class Buckets:
    """Puts records of like length together, so that (longest length + most targets) x records <= `budget`.

    `stretch` leaves room for records that grow by that factor when they are read. Without a seed, records stay in
    file order unless `always_sort` is set. A record shorter than `floor` counts as that long.
    """

    budget: int
    stretch: float = 1.0
    always_sort: bool = False
    floor: int = 0

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        order = self._order(np.maximum(lengths, self.floor), seed)
        lengths, targets = lengths[order], targets[order]
        # A length is a rounded count, so growing it can gain a little more than its share.
        room = lengths if self.stretch == 1 else ((lengths + 3) * self.stretch).astype(np.int64)
        room = np.maximum(room, self.floor)
        edges = [0]
        while (start := edges[-1]) < len(order):
            candidates = slice(start, start + self.budget // int(room[start] + targets[start]))
            widths = np.maximum.accumulate(room[candidates]) + np.maximum.accumulate(targets[candidates])
            fitting = np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= self.budget)
            edges.append(start + max(int(fitting), 1))
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return Layout(order, offsets, offsets[:-1], offsets[1:], targets, np.array(edges))

    def for_evaluation(self) -> Packer:
        return replace(self, stretch=1.0, always_sort=True)

    def _order(self, lengths: Ints, seed: int | None) -> Ints:
        if seed is None:
            return np.argsort(-lengths, kind="stable") if self.always_sort else np.arange(len(lengths))
        noise = scramble(np.arange(len(lengths), dtype=np.uint64), derive_seed(seed, "buckets")) % np.uint64(_NOISE)
        return np.argsort(-lengths * (_SCALE + noise.astype(np.int64)), kind="stable")
