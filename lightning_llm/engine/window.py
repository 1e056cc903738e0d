"""A window: the examples that are shuffled and packed together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_llm.engine.encoding import Columns
from lightning_llm.engine.formats import place
from lightning_llm.engine.hashing import Ints, digest
from lightning_llm.engine.prepared import PreparedShard


class Selection(NamedTuple):
    """The rows that a window takes from one shard."""

    shard: PreparedShard
    rows: Ints


class Window:
    """Selections from several shards, numbered as one list of records."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        nothing = np.empty(0, np.int64)
        self.lengths: Ints = np.concatenate([nothing, *(shard.lengths[rows] for shard, rows in selections)])
        self.targets: Ints = np.concatenate([nothing, *(shard.targets[rows] for shard, rows in selections)])
        self.digest = digest([(shard.digest(), len(rows)) for shard, rows in selections])
        self.holds: Sequence[object] = ()
        """Whatever must stay in the cache for as long as this window is in use."""
        self.shards = [shard for shard, _ in selections]
        self._rows = np.concatenate([nothing, *(rows for _, rows in selections)])
        self._owners = np.repeat(np.arange(len(selections), dtype=np.int32), [len(rows) for _, rows in selections])

    @classmethod
    def interleaved(cls, lanes: Sequence[Sequence[Selection]]) -> "Window":
        """Each lane's records in their order, spread evenly among those of the others."""
        window = cls([selection for lane in lanes for selection in lane])
        counts = [sum(len(rows) for _, rows in lane) for lane in lanes]
        order = np.argsort(
            np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts]), kind="stable"
        )
        window.lengths, window.targets = window.lengths[order], window.targets[order]
        window._rows, window._owners = window._rows[order], window._owners[order]
        return window

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self, record: int) -> Columns:
        return self.shards[int(self._owners[record])].columns(int(self._rows[record]))

    def place(self, record: int) -> str:
        """The file and line of a record."""
        return place(*self.shards[self._owners[record]].origin(int(self._rows[record])))
