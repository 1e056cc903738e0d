"""A window: the examples that are shuffled and packed together."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.encoding import Columns, Encoder, JoinsRecords, Rows
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import Ints, digest


class Selection(NamedTuple):
    """The rows that a window takes from one shard, or from the chunks that its documents are `joined` into."""

    shard: PreparedShard
    rows: Ints
    joined: Rows | None = None
    source: str = ""

    @classmethod
    def of(cls, shard: PreparedShard, rows: Ints, encoder: Encoder, skipped: Ints, source: str) -> "Selection":
        if not isinstance(encoder, JoinsRecords):
            return cls(shard, rows, None, source)
        chunks = encoder.join(shard, rows, skipped)
        return cls(shard, np.flatnonzero(chunks.targets), chunks, source)

    @property
    def records(self) -> Rows:
        """The table that `rows` index: the joined chunks if there are any, else the shard."""
        return self.shard if self.joined is None else self.joined

    @property
    def lengths(self) -> Ints:
        return self.records.lengths[self.rows]


class Window:
    """Selections from several shards, numbered as one list of records."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        nothing = np.empty(0, np.int64)
        self.lengths: Ints = np.concatenate([nothing, *(each.lengths for each in selections)])
        self.targets: Ints = np.concatenate([nothing, *(each.records.targets[each.rows] for each in selections)])
        self.digest = digest([(each.records.digest(), len(each.rows)) for each in selections])
        self.holds: Sequence[object] = ()
        """Holds on the cache entries that must stay for as long as this window is in use."""
        self.shards = [each.shard for each in selections]
        self._records = [each.records for each in selections]
        self._sources = [each.source for each in selections]
        self._rows = np.concatenate([nothing, *(each.rows for each in selections)])
        self._owners = np.repeat(np.arange(len(selections), dtype=np.int32), [len(each.rows) for each in selections])

    @classmethod
    def interleaved(cls, lanes: Sequence[Sequence[Selection]]) -> "Window":
        """Each lane's records in their order, spread evenly among those of the others."""
        window = cls([selection for lane in lanes for selection in lane])
        counts = [sum(len(each.rows) for each in lane) for lane in lanes]
        order = np.argsort(
            np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts]), kind="stable"
        )
        window.lengths, window.targets = window.lengths[order], window.targets[order]
        window._rows, window._owners = window._rows[order], window._owners[order]
        return window

    def after(self, leftovers: Sequence[Selection]) -> "Window":
        """The same window, with these records before its own."""
        window, first = copy(self), Window(leftovers)
        window.lengths = np.concatenate([first.lengths, self.lengths])
        window.targets = np.concatenate([first.targets, self.targets])
        window._records, window._sources = first._records + self._records, first._sources + self._sources
        window._rows = np.concatenate([first._rows, self._rows])
        window._owners = np.concatenate([first._owners, self._owners + len(leftovers)])
        return window

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self, record: int) -> Columns:
        return self._records[int(self._owners[record])].columns(int(self._rows[record]))

    def piece(self, record: int, start: int, stop: int) -> Columns:
        columns = self.columns(record)
        if stop - start == self.lengths[record]:
            return columns
        # A single value is of the whole record, and stays with each of its pieces.
        return {name: values if len(values) == 1 else values[start:stop] for name, values in columns.items()}

    def origins(self, record: int) -> list[tuple[str, int]]:
        """The file and the position that a record came from. A chunk of several documents has those of each."""
        return self._records[int(self._owners[record])].origins(int(self._rows[record]))

    def source(self, record: int) -> str:
        return self._sources[int(self._owners[record])]

    def place(self, record: int) -> str:
        return place(*self.origins(record)[0])
