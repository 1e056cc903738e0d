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
        self._shards = [shard for shard, _ in selections]
        self._rows = np.concatenate([nothing, *(rows for _, rows in selections)])
        self._owners = np.repeat(np.arange(len(selections), dtype=np.int32), [len(rows) for _, rows in selections])

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self, record: int) -> Columns:
        return self._shards[self._owners[record]].columns(self._rows[record])

    def place(self, record: int) -> str:
        """The file and line of a record."""
        return place(*self._shards[self._owners[record]].origin(int(self._rows[record])))
