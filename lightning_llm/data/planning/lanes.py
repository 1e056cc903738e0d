"""One lane of a mix: a source with a weight or a quota, or all the others together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.ordering import Ordering
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.planning.window import Selection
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
    """A lane while a window is taken. Its place is four integers: shard, row in its group, records and tokens read."""

    def __init__(
        self, shards: Sequence[Shard], ordering: Ordering, epoch: int, selector: Selector, place: Sequence[int]
    ) -> None:
        self.source = shards[0].source
        self.visit, self.row, self.records, self.tokens = place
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
        while self.records < records and (repeat or not self.seen_once):
            if self.seen_once and self.records == 0:
                raise UserError(f"No record of {self.source} is left to meet its weight or quota with.")
            group = self._head()
            lengths = group.lengths[self.row :]
            nearest = int(np.searchsorted(np.cumsum(lengths) - lengths / 2, tokens - self.tokens))
            count = int(min(nearest, records - self.records))
            self._advance(group, count)
            if count < len(lengths):
                return

    def close_quota(self) -> None:
        if not self.seen_once and self.row:
            group = self._head()
            self.stats.append((group.shards[0].label, DataStats(dropped={"over quota": len(group.order) - self.row})))

    def _later(self) -> list[Shard]:
        return self._order[1][self.visit + self._in_a_group :]

    def _open_ahead(self, size: float) -> None:
        """Groups that will be read are opened together: ranks share the work, and the ledger is read once."""
        groups = (
            int(np.searchsorted(np.cumsum([each.size for each in self._later()]), size, "right")) // self._in_a_group
        )
        self._selector.keep(self._order[1], self.visit, self.visit + (1 + groups) * self._in_a_group)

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
            if self._order[0] != lap:
                self._order = lap, self._ordering.lap(self._shards, self._epoch, lap)
            shards = self._order[1][index : index + self._in_a_group]
            kept = self._selector.keep(self._order[1], index, index + len(shards))
            lengths = np.concatenate([each.selection.lengths for each in kept])
            order = self._ordering.rows(len(lengths), self._epoch, lap, shards[0].number)
            self._group = self.visit, _Group(shards, kept, order, lengths[order])
        return self._group[1]
