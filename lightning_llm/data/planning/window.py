"""A window: the examples that are shuffled and packed together."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.encoding import Columns, Encoder, JoinsRecords, Rows
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import Ints, digest

STRETCH = IDENTITY, LAP, ROW, START, STOP = range(5)
"""The columns of an array of stretches of the corpus's records. A whole record stops at 0."""


class Selection(NamedTuple):
    """The rows that a window takes from one shard, or from the chunks that its documents are `joined` into."""

    shard: PreparedShard
    rows: Ints
    joined: Rows | None = None
    source: str = ""
    identity: int = -1
    """That of the shard."""
    lap: int = 0
    """How many passes over its source came before, in this epoch."""
    stands_for: Ints | None = None
    """The `STRETCH` that each row is, if the table is not the shard's own."""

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


class Provenance(NamedTuple):
    """Where a window's records lie in the corpus. It keeps no shard in the cache."""

    selections: Sequence[tuple[int, int, Ints | None]]
    """The `identity`, `lap` and `stands_for` of each."""
    owners: NDArray[np.int32]
    rows: Ints
    lengths: Ints

    def of_records(self, records: Ints) -> Ints:
        owners, stretches = self.owners[records], np.zeros((len(records), len(STRETCH)), np.int64)
        stretches[:, :ROW] = np.array([each[:ROW] for each in self.selections], np.int64).reshape(-1, ROW)[owners]
        stretches[:, ROW] = self.rows[records]
        for owner, (*_, stands_for) in enumerate(self.selections):
            if stands_for is not None:
                stretches[owners == owner] = stands_for[self.rows[records[owners == owner]]]
        return stretches

    def of_pieces(self, records: Ints, starts: Ints, stops: Ints) -> Ints:
        stretches, is_cut = self.of_records(records), stops - starts < self.lengths[records]
        stretches[is_cut, START:] = stretches[is_cut, START, None] + np.stack([starts, stops], axis=1)[is_cut]
        return stretches


class Window:
    """Selections from several shards, numbered as one list of records."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        nothing = np.empty(0, np.int64)
        self.lengths: Ints = np.concatenate([nothing, *(each.lengths for each in selections)])
        self.targets: Ints = np.concatenate([nothing, *(each.records.targets[each.rows] for each in selections)])
        self.digest = digest([(each.records.digest(), len(each.rows)) for each in selections])
        self.holds: Sequence[object] = ()
        """Holds on the cache entries that must stay for as long as this window is in use."""
        self.rounds: Ints | None = None
        """Each record's, if the window has several."""
        self.shards = [each.shard for each in selections]
        self._records = [each.records for each in selections]
        self._sources = [each.source for each in selections]
        self._selections = [(each.identity, each.lap, each.stands_for) for each in selections]
        self._rows = np.concatenate([nothing, *(each.rows for each in selections)])
        self._owners = np.repeat(np.arange(len(selections), dtype=np.int32), [len(each.rows) for each in selections])

    @classmethod
    def interleaved(cls, lanes: Sequence[Sequence[Selection]], rounds: Ints | None) -> "Window":
        """Each lane's records in their order, spread evenly among those of the others."""
        window = cls([selection for lane in lanes for selection in lane])
        counts = [sum(len(each.rows) for each in lane) for lane in lanes]
        order = np.argsort(
            np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts]), kind="stable"
        )
        window.lengths, window.targets = window.lengths[order], window.targets[order]
        window._rows, window._owners = window._rows[order], window._owners[order]
        window.rounds = None if rounds is None else rounds[order]
        return window

    def after(self, leftovers: Sequence[Selection], rounds: Sequence[int]) -> "Window":
        """The same window, with these records before its own. The last of their `rounds`, if any, joins its first."""
        window, first = copy(self), Window(leftovers)
        if self.rounds is not None or len(set(rounds)) > 1:
            theirs = np.array(rounds) - max(rounds) if rounds else np.zeros(len(first), np.int64)
            window.rounds = np.concatenate([theirs, np.zeros_like(self._rows) if self.rounds is None else self.rounds])
        window._selections = first._selections + self._selections
        window.lengths = np.concatenate([first.lengths, self.lengths])
        window.targets = np.concatenate([first.targets, self.targets])
        window._records, window._sources = first._records + self._records, first._sources + self._sources
        window._rows = np.concatenate([first._rows, self._rows])
        window._owners = np.concatenate([first._owners, self._owners + len(leftovers)])
        return window

    @property
    def provenance(self) -> Provenance:
        return Provenance(self._selections, self._owners, self._rows, self.lengths)

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self, record: int) -> Columns:
        return self._records[self._owners.item(record)].columns(self._rows.item(record))

    def piece(self, record: int, start: int, stop: int) -> Columns:
        columns = self.columns(record)
        return columns if stop - start == self.lengths.item(record) else piece_of(columns, start, stop)

    def origins(self, record: int) -> list[tuple[str, int]]:
        """The file and the position that a record came from. A chunk of several documents has those of each."""
        return self._records[int(self._owners[record])].origins(int(self._rows[record]))

    def source(self, record: int) -> str:
        return self._sources[int(self._owners[record])]

    def place(self, record: int) -> str:
        return place(*self.origins(record)[0])


def piece_of(columns: Columns, start: int, stop: int) -> Columns:
    """A single value is of the whole record, and stays with each of its pieces."""
    return {name: values if len(values) == 1 else values[start:stop] for name, values in columns.items()}
