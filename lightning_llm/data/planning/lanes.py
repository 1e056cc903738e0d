"""One lane of a mix: a source with a weight or a quota, or all the others together."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.backlog import Backlog, LaneEnd, Rest
from lightning_llm.data.planning.ordering import Ordering
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.planning.window import Selection, Window
from lightning_llm.data.selection import Kept, Selector
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError


class _Group(NamedTuple):
    """Shards that are drawn from together. Their records are numbered as one list."""

    shards: Sequence[Shard]
    kept: Sequence[Kept]
    order: Ints
    """The records in the order in which they are taken."""
    lengths: Ints
    """In that order."""


class Lane:
    """A lane while a window is taken. Its place is four integers: shard, row in its group, records and tokens read.

    In the epoch in which the mix changed, its first lap is what the `backlog` has of it, if that has anything. In a
    later one, it is the rest of the pass that is `carried` over from the epoch before.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        ordering: Ordering,
        epoch: int,
        selector: Selector,
        place: Sequence[int],
        backlog: Backlog | None,
        carried: Sequence[int],
    ) -> None:
        self.source, self._label = shards[0].source, shards[0].lane
        pending = len(backlog.pending(shards)) if backlog else 0
        self._backlog = backlog if pending or self._label is None else None
        given = min(backlog.records.get(shards[0].label, 0), self.source.quota or 0) if backlog else 0
        begin = carried[2:] or (len(shards) - pending if self._backlog else 0, 0)
        self.visit, self.row, self.records, self.tokens = place or (*begin, given, 0)
        self._first_pass = carried[:2] or (epoch, 0)
        self.opens_lap = self.visit > 0 and self.visit % len(shards) == 0 and self.row == 0
        """Whether the window before has ended a pass."""
        self.selections: list[Selection] = []
        self.stats: list[tuple[str, DataStats]] = []
        self._shards, self._ordering, self._epoch, self._selector = shards, ordering, epoch, selector
        self._in_a_group = ordering.group(shards)
        self._order: tuple[int, list[Shard]] = -1, []
        self._group: tuple[int, _Group] | None = None

    @property
    def seen_once(self) -> bool:
        return self.visit >= len(self._shards)

    def per_byte(self) -> tuple[float, float]:
        """Records and tokens for each stored byte, judged by the group in hand."""
        shards, kept, _, _ = self._head()
        size = sum(shard.size for shard in shards)
        if not (records := sum(each.records for each in kept)):
            return 1 / size, 1.0
        return records / size, float(sum(each.selection.shard.lengths.sum() for each in kept)) / size

    def unseen_tokens(self) -> float:
        """An estimate for the rest of the first pass, which is exact within its last group."""
        if self.seen_once:
            return 0
        in_hand = float(self._head().lengths[self.row :].sum())
        return in_hand + sum(shard.size for shard in self._later()) * self.per_byte()[1]

    def read(self, *, records: float = math.inf, tokens: float = math.inf, repeat: bool) -> None:
        """Go on until the epoch has this many records, or is as near as it can get to this many tokens."""
        if not self.seen_once and self.records < records:
            records_a_byte, tokens_a_byte = self.per_byte()
            self._open_ahead(min((records - self.records) / records_a_byte, (tokens - self.tokens) / tokens_a_byte))
        fruitful = self.visit
        while self.records < records and (repeat or not self.seen_once):
            if self.visit - fruitful >= 2 * len(self._shards):
                raise UserError(f"No record of {self.source} is left to meet its weight or quota with.")
            group = self._head()
            lengths = group.lengths[self.row :]
            nearest = int(np.searchsorted(np.cumsum(lengths) - lengths / 2, tokens - self.tokens))
            count = int(min(nearest, records - self.records))
            self._advance(group, count)
            if count < len(lengths):
                return
            fruitful = self.visit if count else fruitful

    def end(self) -> LaneEnd:
        lap, index = divmod(self.visit, len(self._shards))
        in_hand, later = None, self._order_of(lap)[index:]
        if self.row:
            group = self._head()
            records = Window([each.selection for each in group.kept]).provenance
            in_hand, later = (records, group.order[self.row :]), later[len(group.shards) :]
        is_over = self._label is None and self.seen_once
        return LaneEnd(
            self._label, self._shards, lap, [] if is_over else later, self._rests(lap), self.records, in_hand
        )

    def close_quota(self) -> None:
        if self.source.quota and not self.seen_once and self.row:
            group = self._head()
            self.stats.append((group.shards[0].label, DataStats(dropped={"over quota": len(group.order) - self.row})))

    def unfinished(self) -> tuple[int, ...]:
        """At the epoch's end: what the next has as `carried`. Only a source with a weight goes on where it stood."""
        lap, index = divmod(self.visit, len(self._shards))
        goes_on = self.source.weight and self._ordering.keeps_passes_apart and not (self._backlog and lap == 0)
        return (*self._pass(lap), index, self.row) if goes_on and (index or self.row) else ()

    def _pass(self, lap: int) -> tuple[int, int]:
        """What the order of a lap is drawn from."""
        return (self._epoch, lap) if lap else (self._first_pass[0], self._first_pass[1])

    def _order_of(self, lap: int) -> list[Shard]:
        if self._order[0] != lap:
            order = self._ordering.lap(self._shards, *self._pass(lap))
            if self._backlog and lap == 0:
                pending = self._backlog.pending(order)
                numbers = {shard.number for shard in pending}
                order = [shard for shard in order if shard.number not in numbers] + pending
            self._order = lap, order
        return self._order[1]

    def _rests(self, lap: int) -> Mapping[int, Rest]:
        return self._backlog.rests if self._backlog and lap == 0 else {}

    def _later(self) -> list[Shard]:
        return self._order_of(0)[self.visit + self._in_a_group :]

    def _open_ahead(self, size: float) -> None:
        """Groups that will be read are opened together: ranks share the work, and the ledger is read once."""
        groups = (
            int(np.searchsorted(np.cumsum([each.size for each in self._later()]), size, "right")) // self._in_a_group
        )
        self._selector.keep(self._order_of(0), self.visit, self.visit + (1 + groups) * self._in_a_group)

    def _advance(self, group: _Group, count: int) -> None:
        drawn, first = self._ordering.arrange(group.order[self.row : self.row + count]), 0
        entered = self.row == 0 and (count > 0 or len(group.order) == 0)
        for shard, (selection, left_out, _) in zip(group.shards, group.kept, strict=True):
            own = drawn[(drawn >= first) & (drawn < first + len(selection.rows))] - first
            first += len(selection.rows)
            taken = selection._replace(rows=selection.rows[own])
            tokens = int(taken.lengths.sum())
            if self.seen_once:
                self.stats.append((shard.label, DataStats(repeated_records=len(own), repeated_tokens=tokens)))
            else:
                self.stats.append((shard.label, DataStats(len(own), tokens) + (left_out if entered else DataStats())))
            self.selections += [taken] if len(own) else []
            self.tokens += tokens
        self.records, self.row = self.records + count, self.row + count
        if self.row == len(group.order):
            self.visit, self.row = self.visit + len(group.shards), 0

    def _head(self) -> _Group:
        """The group in hand."""
        if self._group is None or self._group[0] != self.visit:
            lap, index = divmod(self.visit, len(self._shards))
            shards = self._order_of(lap)[index : index + self._in_a_group]
            kept = self._selector.keep(self._order_of(lap), index, index + len(shards), self._rests(lap))
            kept = [each._replace(selection=each.selection._replace(lap=lap)) for each in kept]
            lengths = np.concatenate([each.selection.lengths for each in kept])
            order = self._ordering.rows(len(lengths), *self._pass(lap), shards[0].number)
            self._group = self.visit, _Group(shards, kept, order, lengths[order])
        return self._group[1]
