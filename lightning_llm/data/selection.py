"""What is left of a shard for training, once duplicates and held-out records are gone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_llm.data.cache.leases import Hold
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.dedup import Ledger, ShardChanged, Visit
from lightning_llm.data.encoding import JoinsRecords
from lightning_llm.data.hashing import Ints
from lightning_llm.data.holdout import HeldOut
from lightning_llm.data.planning.shards import Shard, rest_of_files
from lightning_llm.data.planning.window import Selection
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError


class Kept(NamedTuple):
    selection: Selection
    left_out: DataStats
    records: int
    """How many the shard would give if none were left out."""


class Selector:
    """Opens the shards of one window, each once."""

    def __init__(self, preparer: Preparer, ledger: Ledger | None, held_out: Callable[[], HeldOut | None]) -> None:
        self.holds: list[Hold] = []
        """Holds on the later shards of the files that were opened, which would otherwise be fetched again."""
        self._preparer = preparer
        self._ledger = ledger
        self._held_out = held_out
        self._kept: dict[int, Kept] = {}

    def open(self, order: Sequence[Shard], start: int, stop: int) -> list[PreparedShard]:
        if later := self._preparer.read_with_others(rest_of_files(order, stop)):
            self.holds.append(self._preparer.hold(later))
        return self._preparer.open(order[start:stop])

    def keep(self, order: Sequence[Shard], start: int, stop: int) -> list[Kept]:
        shards = order[start:stop]
        if any(shard.number not in self._kept for shard in shards):
            prepared = self.open(order, start, stop)
            held_out = self._held_out()
            for shard, ready, distinct in zip(shards, prepared, self._distinct(shards, prepared), strict=True):
                self._kept[shard.number] = self._keep(ready, distinct, held_out, shard.label)
        return [self._kept[shard.number] for shard in shards]

    def _keep(self, shard: PreparedShard, distinct: Ints, held_out: HeldOut | None, source: str) -> Kept:
        encoder = self._preparer.encoder
        rows, skipped = (distinct, np.zeros_like(distinct)) if held_out is None else held_out.without(shard, distinct)
        selection = Selection.of(shard, rows, encoder, skipped, source)
        dropped = {"duplicate": len(shard) - len(distinct), "held out": len(distinct) - len(rows)}
        records = len(shard)
        if isinstance(encoder, JoinsRecords):
            dropped["nothing to predict"] = len(selection.records.lengths) - len(selection.rows)
            records = math.ceil(shard.lengths.sum() / encoder.room)
        return Kept(selection, shard.remarks() + DataStats(dropped=dropped), records)

    def _distinct(self, shards: Sequence[Shard], ready: list[PreparedShard]) -> list[Ints]:
        if self._ledger is None:
            return [np.arange(len(shard)) for shard in ready]
        try:
            return self._ledger.keep(
                [Visit(s.number, r.digest(), r.hashes) for s, r in zip(shards, ready, strict=True)]
            )
        except ShardChanged as changed:
            first, *others = next(shard for shard in shards if shard.number == changed.args[0]).files
            which = f"{first.name}, or one of the {len(others)} files after it," if others else first.name
            raise UserError(f"{which} changed after this run read it. Put it back, or start a new run.") from None
