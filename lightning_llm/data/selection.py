"""What is left of a shard for training, once duplicates and held-out records are gone."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from lightning_llm.data.cache.leases import Hold
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.cleaning.ledger import Ledger, Partner, ShardChanged, Visit
from lightning_llm.data.cleaning.minhash import Matcher
from lightning_llm.data.encoding import JoinsRecords
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import Ints
from lightning_llm.data.holdout import HeldOut
from lightning_llm.data.planning.backlog import Rest
from lightning_llm.data.planning.shards import Shard, rest_of_files
from lightning_llm.data.planning.window import Selection
from lightning_llm.data.stats import EXAMPLES_OF_A_REASON, DataStats
from lightning_llm.errors import UserError

_NO_RESTS: Mapping[int, Rest] = MappingProxyType({})
_Find = Callable[[Ints, int], tuple[Ints, list[Partner]]]
"""The near copies among some rows, and the partners of so many of the first."""


class Kept(NamedTuple):
    selection: Selection
    left_out: DataStats
    records: int
    """How many the shard would give if none were left out."""


class Pair(NamedTuple):
    """A record that was dropped as a near copy, by its place, its shard's identity and its row."""

    place: str
    shard: int
    row: int
    partner: Partner


class Selector:
    """Opens the shards of one window, each once. With a `matcher`, near copies of held-out records go too."""

    def __init__(
        self,
        preparer: Preparer,
        ledger: Ledger | None,
        held_out: Callable[[], HeldOut | None],
        matcher: Matcher | None = None,
    ) -> None:
        self.holds: list[Hold] = []
        """Holds on the later shards of the files that were opened, which would otherwise be fetched again."""
        self.pairs: list[Pair] = []
        """The first few of each shard."""
        self.extents: dict[int, list[int]] = {}
        """For each shard of several files, by its identity: what `Rest.extents` is."""
        self._preparer, self._ledger, self._held_out, self._matcher = preparer, ledger, held_out, matcher
        self._kept: dict[int, Kept] = {}

    def open(self, order: Sequence[Shard], start: int, stop: int) -> list[PreparedShard]:
        if later := self._preparer.read_with_others(rest_of_files(order, stop)):
            self.holds.append(self._preparer.hold(later))
        return self._preparer.open(order[start:stop])

    def keep(self, order: Sequence[Shard], start: int, stop: int, rests: Mapping[int, Rest] = _NO_RESTS) -> list[Kept]:
        """Of a shard among the `rests`, only that. What it leaves out was counted when it was begun."""
        shards = order[start:stop]
        if any(shard.number not in self._kept for shard in shards):
            prepared = self.open(order, start, stop)
            held_out = self._held_out()
            visits = [
                Visit(s.identity, r.digest(), r.hashes, r, s.lineage[1:]) for s, r in zip(shards, prepared, strict=True)
            ]
            for shard, visit, ready, distinct in zip(
                shards, visits, prepared, self._distinct(shards, visits), strict=True
            ):
                if shard.number not in self._kept:
                    self._kept[shard.number] = self._keep(shard, visit, ready, distinct, held_out)
        kept = ((self._kept[shard.number], rests.get(shard.identity)) for shard in shards)
        return [own if rest is None else Kept(rest.of(own.selection), DataStats(), own.records) for own, rest in kept]

    def _keep(self, shard: Shard, visit: Visit, ready: PreparedShard, distinct: Ints, held_out: HeldOut | None) -> Kept:
        encoder = self._preparer.encoder
        rows, skipped = (distinct, np.zeros_like(distinct)) if held_out is None else held_out.without(ready, distinct)
        dropped = {"duplicate": len(ready) - len(distinct), "held out": len(distinct) - len(rows)}
        near = DataStats()
        for reason, find in self._near_copies(visit, ready, held_out):
            # The rest of a document whose start is held out is like itself, and stays.
            copies, partners = find(rows[skipped == 0], EXAMPLES_OF_A_REASON)
            near += self._noted(reason, shard, ready, copies, partners)
            rows, skipped = (each[~np.isin(rows, copies)] for each in (rows, skipped))
        selection = Selection.of(ready, rows, encoder, skipped, shard.label)._replace(identity=shard.identity)
        records, (files, _), tokens = len(ready), ready.places(), None
        if isinstance(encoder, JoinsRecords):
            dropped["nothing to predict"] = len(selection.records.lengths) - len(selection.rows)
            records, files, tokens = (
                math.ceil(ready.lengths.sum() / encoder.room),
                files[rows],
                ready.lengths[rows] - skipped,
            )
        if len(shard.files) > 1:
            self.extents[shard.identity] = np.bincount(files, tokens, len(shard.files)).astype(int).tolist()
        return Kept(selection, ready.remarks() + DataStats(dropped=dropped) + near, records)

    def _near_copies(self, visit: Visit, ready: PreparedShard, held_out: HeldOut | None) -> Iterator[tuple[str, _Find]]:
        if self._matcher is not None and held_out is not None:
            yield "near copy of a held-out record", partial(held_out.near_copies, self._matcher, ready)
        if self._matcher is not None and self._ledger is not None:
            yield "near duplicate", partial(self._ledger.near_copies, visit)

    def _noted(
        self, reason: str, shard: Shard, ready: PreparedShard, copies: Ints, partners: list[Partner]
    ) -> DataStats:
        rows = zip(copies[: len(partners)].tolist(), partners, strict=True)
        pairs = [Pair(place(*ready.origin(row)), shard.identity, row, partner) for row, partner in rows]
        self.pairs += pairs
        examples = [f"{own}: {reason}: {other.similarity:.0%} like {other.place}" for own, _, _, other in pairs]
        return DataStats(dropped={reason: len(copies)}, examples={reason: examples})

    def _distinct(self, shards: Sequence[Shard], visits: Sequence[Visit]) -> list[Ints]:
        if self._ledger is None:
            return [np.arange(len(visit.hashes)) for visit in visits]
        try:
            return self._ledger.keep(visits)
        except ShardChanged as changed:
            first, *others = next(shard for shard in shards if shard.identity == changed.args[0]).files
            which = f"{first.name}, or one of the {len(others)} files after it," if others else first.name
            raise UserError(f"{which} changed after this run read it. Put it back, or start a new run.") from None
