"""Exact deduplication by 96-bit content hashes: 12 bytes a document, on disk.

Among ten billion documents, the chance that any two different ones share a hash is below one in a billion.
"""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.atomic import atomic, flush_to_disk
from lightning_llm.data.hashing import Ints

_BYTES_A_HASH = 12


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


class Visit(NamedTuple):
    """A shard as the ledger sees it: its number, a digest of its examples, and their hashes."""

    shard: int
    digest: str
    hashes: Hashes


class _Entry(NamedTuple):
    ordinal: int
    digest: str
    size: int


class ShardChanged(Exception):
    """The ledger holds other content for the shard whose number this carries."""


class LedgerIncomplete(Exception):
    """Entries that a cursor counts on are not in the folder."""


class Ledger:
    """Which copy of each document a run keeps: the one in the shard that it met first.

    Each shard adds one entry, the sorted hashes that were new in it, in a file that is never rewritten. Every rank
    meets the shards in one order, so all write the same files, and a cursor needs only their `count`. Later epochs
    add nothing. An entry's name holds its number of hashes: one that is cut short would pass documents off as copies.
    """

    def __init__(self, folder: Path, count: int) -> None:
        self.count = count
        self._folder = folder
        self._unsaved: dict[int, Hashes] = {}
        self._entries: dict[int, _Entry] = {}
        for path in folder.glob("*.hashes"):
            ordinal, shard, digest, size = path.stem.split("-")
            if path.stat().st_size == int(size) * _BYTES_A_HASH:
                self._entries[int(shard)] = _Entry(int(ordinal), digest, int(size))
        if sum(entry.ordinal < count for entry in self._entries.values()) < count:
            raise LedgerIncomplete

    def keep(self, visits: Sequence[Visit]) -> list[Ints]:
        """The rows that each of these distinct shards keeps, in file order."""
        for visit in visits:
            if self._entries.get(visit.shard, (0, visit.digest))[1] != visit.digest:
                raise ShardChanged(visit.shard)
        new = [visit for visit in visits if self._entries.get(visit.shard, (self.count,))[0] >= self.count]
        decided = {} if all(visit.shard in self._entries for visit in new) else self._decide(new)
        self.count += len(new)
        return [decided[visit.shard] if visit.shard in decided else self._recall(visit) for visit in visits]

    def save(self) -> None:
        for shard, hashes in self._unsaved.items():
            with atomic(self._path(shard)) as partial:
                partial.write_bytes(hashes.high.tobytes() + hashes.low.tobytes())
                flush_to_disk(partial)

    def _decide(self, new: Sequence[Visit]) -> dict[int, Ints]:
        hashes = Hashes.join(visit.hashes for visit in new)
        first = hashes.first_copies()
        distinct = hashes[first]
        unseen = np.ones(len(first) + 1, dtype=bool)  # The spare last place takes the -1 of what is not found.
        for shard, entry in self._entries.items():
            if entry.ordinal < self.count:
                unseen[distinct.find(self._read(shard))] = False
        kept = first[unseen[:-1]]
        decided, start = {}, 0
        for ordinal, visit in enumerate(new, self.count):
            rows = kept[(kept >= start) & (kept < start + len(visit.hashes))] - start
            self._entries[visit.shard] = _Entry(ordinal, visit.digest, len(rows))
            self._unsaved[visit.shard] = visit.hashes[rows]
            decided[visit.shard] = np.sort(rows)
            start += len(visit.hashes)
        return decided

    def _recall(self, visit: Visit) -> Ints:
        first = visit.hashes.first_copies()
        return np.sort(first[self._read(visit.shard).find(visit.hashes[first]) >= 0])

    def _path(self, shard: int) -> Path:
        ordinal, digest, size = self._entries[shard]
        return self._folder / f"{ordinal}-{shard}-{digest}-{size}.hashes"

    def _read(self, shard: int) -> Hashes:
        if shard in self._unsaved:
            return self._unsaved[shard]
        count = self._entries[shard].size
        with self._path(shard).open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if count else b""
        return Hashes(np.frombuffer(content, "<u8", count), np.frombuffer(content, "<u4", count, 8 * count))
