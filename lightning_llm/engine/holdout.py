"""Choosing validation records out of the training data, and keeping every copy of them out of training."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import orjson

from lightning_llm.engine.dedup import Hashes
from lightning_llm.engine.encoding import Example
from lightning_llm.engine.hashing import Ints, derive_seed, scramble
from lightning_llm.engine.prepared import PreparedShard, ShardBuilder, read_table, write_table
from lightning_llm.errors import UserError


class HeldOut:
    """A copy of the chosen records, by source, so that validation needs none of the shards that they came from."""

    def __init__(self, shard: PreparedShard, counts: Mapping[str, int]) -> None:
        self.shard = shard
        edges = np.cumsum([0, *counts.values()])
        self.rows = {label: np.arange(edges[i], edges[i + 1]) for i, label in enumerate(counts)}
        self._sorted = shard.hashes[shard.hashes.first_copies()]

    def without(self, shard: PreparedShard, rows: Ints) -> Ints:
        """Those of `rows` that are no copy of a held-out record."""
        return rows[self._sorted.find(shard.hashes[rows]) < 0]

    def save(self, path: Path) -> None:
        about = {"names": self.shard.names, "counts": {label: len(rows) for label, rows in self.rows.items()}}
        write_table(path, self.shard.table.replace_schema_metadata({"held_out": orjson.dumps(about)}))

    @classmethod
    def load(cls, path: Path) -> "HeldOut | None":
        if (table := read_table(path)) is None:
            return None
        about = orjson.loads(table.schema.metadata[b"held_out"])
        return cls(PreparedShard(table, about["names"]), about["counts"])

    @classmethod
    def choose(cls, windows: Iterable[Sequence[tuple[str, PreparedShard]]], count: int, seed: int) -> "HeldOut":
        """`count` distinct records, by a seeded draw on their content, from as few of the first windows as it takes."""
        pool: list[tuple[str, PreparedShard]] = []
        for window in windows:
            pool += window
            hashes = Hashes.join(shard.hashes for _, shard in pool)
            distinct = hashes.first_copies()
            if len(distinct) > count:
                draw = scramble(hashes.high[distinct], derive_seed(seed, "held out"))
                return cls._copy(pool, np.sort(distinct[np.argsort(draw, kind="stable")[:count]]))
        raise UserError(
            f"val_size is {count:,}, but train has only {len(distinct):,} distinct records, so none would be left. "
            "Lower val_size. A plain text file is one record, unless its source sets sample_by to paragraph or line."
        )

    @classmethod
    def _copy(cls, pool: Sequence[tuple[str, PreparedShard]], chosen: Ints) -> "HeldOut":
        starts = np.cumsum([0, *(len(shard) for _, shard in pool)])
        by_label: dict[str, list[tuple[PreparedShard, int]]] = {}
        for record, owner in zip(chosen, np.searchsorted(starts, chosen, side="right") - 1, strict=True):
            label, shard = pool[owner]
            by_label.setdefault(label, []).append((shard, int(record - starts[owner])))
        builder = ShardBuilder()
        names: dict[str, int] = {}
        for records in by_label.values():
            for shard, row in records:
                name, position = shard.origin(row)
                example = Example(shard.columns(row), shard.lengths[row], shard.targets[row])
                builder.keep(example, names.setdefault(name, len(names)), position)
        counts = {label: len(records) for label, records in by_label.items()}
        return cls(PreparedShard(builder.table(), list(names)), counts)
