"""The 96-bit content hashes by which exact copies are found.

Among ten billion documents, the chance that any two different ones share a hash is below one in a billion.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.hashing import Ints


@dataclass(frozen=True)
class Hashes:
    high: NDArray[np.uint64]
    low: NDArray[np.uint32]

    @classmethod
    def join(cls, parts: Iterable["Hashes"]) -> "Hashes":
        parts = [cls(np.empty(0, np.uint64), np.empty(0, np.uint32)), *parts]
        return cls(np.concatenate([part.high for part in parts]), np.concatenate([part.low for part in parts]))

    def __len__(self) -> int:
        return len(self.high)

    def __getitem__(self, rows: Ints) -> "Hashes":
        return Hashes(self.high[rows], self.low[rows])

    def first_copies(self) -> Ints:
        """The first row of each distinct hash, ordered by hash."""
        order = np.argsort(self.high)
        high = self.high[order]
        same_high = high[1:] == high[:-1]
        # Sorting by all keys is several times slower, so it is kept to the rows that tie.
        tied = np.flatnonzero(np.r_[same_high, False] | np.r_[False, same_high])
        rows = order[tied]
        order[tied] = rows[np.lexsort((rows, self.low[rows], self.high[rows]))]
        low = self.low[order]
        return np.delete(order, np.flatnonzero(same_high & (low[1:] == low[:-1])) + 1)

    def find(self, wanted: "Hashes") -> Ints:
        """For each wanted hash its row among these, which are sorted and distinct, or -1."""
        found = np.full(len(wanted), -1)
        pending = np.arange(len(wanted))
        rows = np.searchsorted(self.high, wanted.high)
        while len(pending):
            alive = rows < len(self)
            alive[alive] = self.high[rows[alive]] == wanted.high[pending[alive]]
            pending, rows = pending[alive], rows[alive]
            hit = self.low[rows] == wanted.low[pending]
            found[pending[hit]] = rows[hit]
            pending, rows = pending[~hit], rows[~hit] + 1
        return found
