"""How an epoch is cut into windows: by `EachOnce`, or by `Mix` when sources have weights or quotas.

In a mix each such source is a lane, and all others together are one. A lane is read pass after pass, each in a new
order. A window takes the same share of what every lane still owes the epoch. That share is estimated from the shards in
hand, so no source is read just to count it, and the epoch's last window settles every account exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from lightning_llm.data.hashing import permutation
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.shards import Shard, epoch_order, window_edges
from lightning_llm.data.planning.window import Selection, Window
from lightning_llm.data.selection import Kept, Selector
from lightning_llm.data.sources.source import is_mixed
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError

Stretch = tuple[Sequence[Shard], int, int]
"""Shards in an epoch's order, and the start and stop of some of them."""


class Taken(NamedTuple):
    window: Window
    stats: list[tuple[str, DataStats]]
    done: float
    """The share of the epoch that is done after this window: exactly 1 after the last."""
    places: tuple[int, ...] = ()
    """How far each source of a mix has been read, for the next `WindowStart`."""


@dataclass(frozen=True)
class EachOnce:
    shards: Sequence[Shard]
    window_size: int
    seed: int | None

    def take(self, start: WindowStart, selector: Selector) -> Taken:
        order = epoch_order(self.shards, self.seed, start.epoch)
        first, stop = window_edges(order, self.window_size)[start.window : start.window + 2]
        kept = selector.keep(order, first, stop)
        stats = [
            (shard.label, left_out + DataStats(len(selection.rows), int(selection.lengths.sum())))
            for shard, (selection, left_out, _) in zip(order[first:stop], kept, strict=True)
        ]
        sizes = list(accumulate(shard.size for shard in order))
        return Taken(Window([each.selection for each in kept]), stats, sizes[stop - 1] / sizes[-1])

    def openings(self) -> Iterator[list[Stretch]]:
        """All shards, in groups, as the first epoch meets them."""
        order = epoch_order(self.shards, self.seed, 0)
        return ([(order, first, stop)] for first, stop in pairwise(window_edges(order, self.window_size)))


class _Lane:
    """One lane while a window is taken. Its place is four integers: shard, row in it, records and tokens so far."""

    def __init__(self, shards: Sequence[Shard], seed: int | None, epoch: int, selector: Selector, place: Sequence[int]):
        self.source = shards[0].source
        self.visit, self.row, self.records, self.tokens = place
        self.selections: list[Selection] = []
        self.stats: list[tuple[str, DataStats]] = []
        self._shards, self._seed, self._epoch, self._selector = shards, seed, epoch, selector
        self._order: tuple[int, list[Shard]] = -1, []

    @property
    def seen_once(self) -> bool:
        return self.visit >= len(self._shards)

    def per_byte(self) -> tuple[float, float]:
        """Records and tokens for each stored byte, judged by the shard in hand."""
        shard, kept = self._head()
        if not kept.records:
            return 1 / shard.size, 1.0
        return kept.records / shard.size, float(kept.selection.shard.lengths.sum()) / shard.size

    def unseen_tokens(self) -> float:
        """An estimate for the rest of the first pass, which is exact within its last shard."""
        if self.seen_once:
            return 0
        _, kept = self._head()
        later = sum(shard.size for shard in self._order[1][self.visit + 1 :])
        return float(kept.selection.lengths[self.row :].sum()) + later * self.per_byte()[1]

    def read(self, *, records: float = math.inf, tokens: float = math.inf, repeat: bool) -> None:
        """Go on until the epoch has this many records, or is as near as it can get to this many tokens."""
        if not self.seen_once and self.records < records:
            records_a_byte, tokens_a_byte = self.per_byte()
            self._open_ahead(min((records - self.records) / records_a_byte, (tokens - self.tokens) / tokens_a_byte))
        while self.records < records and (repeat or not self.seen_once):
            if self.seen_once and self.records == 0:
                raise UserError(f"No record of {self.source} is left to meet its weight or quota with.")
            shard, kept = self._head()
            lengths = kept.selection.lengths[self.row :]
            nearest = int(np.searchsorted(np.cumsum(lengths) - lengths / 2, tokens - self.tokens))
            count = int(min(nearest, records - self.records))
            self._advance(shard, kept, count)
            if count < len(lengths):
                return

    def close_quota(self) -> None:
        if not self.seen_once and self.row:
            shard, kept = self._head()
            self.stats.append((shard.label, DataStats(dropped={"over quota": len(kept.selection.rows) - self.row})))

    def _open_ahead(self, size: float) -> None:
        """Shards that will be read are opened together: ranks share the work, and the ledger is read once."""
        later = np.cumsum([shard.size for shard in self._order[1][self.visit + 1 :]])
        self._selector.keep(self._order[1], self.visit, self.visit + 1 + int(np.searchsorted(later, size, "right")))

    def _advance(self, shard: Shard, kept: Kept, count: int) -> None:
        rows = kept.selection.rows
        taken = kept.selection._replace(rows=rows[self.row : self.row + count])
        tokens = int(taken.lengths.sum())
        if self.seen_once:
            self.stats.append((shard.label, DataStats(repeated_records=count, repeated_tokens=tokens)))
        else:
            entered = self.row == 0 and (count > 0 or len(rows) == 0)
            self.stats.append((shard.label, DataStats(count, tokens) + (kept.left_out if entered else DataStats())))
        self.selections += [taken] if count else []
        self.records, self.tokens, self.row = self.records + count, self.tokens + tokens, self.row + count
        if self.row == len(rows):
            self.visit, self.row = self.visit + 1, 0

    def _head(self) -> tuple[Shard, Kept]:
        """The shard in hand, with its rows in this pass's order."""
        lap, index = divmod(self.visit, len(self._shards))
        if self._order[0] != lap:
            self._order = lap, epoch_order(self._shards, self._seed, self._epoch, lap, self._shards[0].number)
        shard = self._order[1][index]
        (kept,) = self._selector.keep(self._order[1], index, index + 1)
        rows = kept.selection.rows
        shuffled = rows[permutation(len(rows), self._seed, "rows", self._epoch, lap, shard.number)]
        return shard, kept._replace(selection=kept.selection._replace(rows=shuffled))


@dataclass(frozen=True)
class Mix:
    shards: Sequence[Shard]
    window_size: int
    seed: int | None

    def __post_init__(self) -> None:
        sources = [shard.source for shard in self.shards]
        if any(source.weight for source in sources) and (bare := [s for s in sources if not is_mixed(s)]):
            raise UserError(f"{bare[0]} has no weight, but other sources have one. Give it a weight or a quota.")

    def take(self, start: WindowStart, selector: Selector) -> Taken:
        groups = self._lanes()
        clock, *places = start.places or [0] * (1 + 4 * len(groups))
        lanes = [_Lane(g, self.seed, start.epoch, selector, places[4 * n : 4 * n + 4]) for n, g in enumerate(groups)]
        weighted = [lane for lane in lanes if lane.source.weight]
        whole = sum(lane.source.weight or 0 for lane in weighted)
        shares = {lane: (lane.source.weight or 0) / whole for lane in weighted}
        span = max((lane.unseen_tokens() / share for lane, share in shares.items()), default=0)
        windows = max(
            1, math.ceil(sum(_owed_bytes(lane, shares.get(lane, 0) * span) for lane in lanes) / self.window_size)
        )
        for lane in lanes:
            if lane.source.quota:
                lane.read(records=lane.records + math.ceil((lane.source.quota - lane.records) / windows), repeat=True)
            elif not lane.source.weight:
                lane.read(
                    tokens=lane.tokens + lane.unseen_tokens() / windows if windows > 1 else math.inf, repeat=False
                )
        clock = _read_by_weight(shares, clock, math.ceil(span / windows) if windows > 1 else math.inf)
        last = all(lane.records == lane.source.quota if lane.source.quota else lane.seen_once for lane in lanes)
        for lane in lanes if last else ():
            lane.close_quota()
        return Taken(
            Window.interleaved([lane.selections for lane in lanes]),
            [entry for lane in lanes for entry in lane.stats],
            1.0 if last else start.done + (1 - start.done) / windows,
            (clock, *(number for lane in lanes for number in (lane.visit, lane.row, lane.records, lane.tokens))),
        )

    def openings(self) -> Iterator[list[Stretch]]:
        orders = [epoch_order(shards, self.seed, 0, 0, shards[0].number) for shards in self._lanes()]
        for index in range(max(map(len, orders))):
            yield [(order, index, index + 1) for order in orders if index < len(order)]

    def _lanes(self) -> list[list[Shard]]:
        mixed = groupby((shard for shard in self.shards if is_mixed(shard.source)), key=lambda shard: shard.label)
        plain = [shard for shard in self.shards if not is_mixed(shard.source)]
        return [list(shards) for _, shards in mixed] + ([plain] if plain else [])


def _owed_bytes(lane: _Lane, tokens_by_weight: float) -> float:
    """About how much of its files a lane must still read in this epoch."""
    if lane.source.quota:
        owed = lane.source.quota - lane.records
        return owed / lane.per_byte()[0] if owed else 0
    owed_tokens = tokens_by_weight if lane.source.weight else lane.unseen_tokens()
    return owed_tokens / lane.per_byte()[1] if owed_tokens else 0


def _read_by_weight(shares: dict[_Lane, float], clock: int, step: float) -> int:
    """Move the clock, the epoch's tokens by weight, on by `step`, or only until every source has been seen once."""
    unseen = [lane for lane in shares if not lane.seen_once]
    for lane in unseen:
        lane.read(tokens=shares[lane] * (clock + step), repeat=False)
    if all(lane.seen_once for lane in unseen):
        clock = max([clock, *(math.floor(lane.tokens / shares[lane]) for lane in unseen)])
    else:
        clock += int(step)
    for lane, share in shares.items():
        if lane.seen_once and (lane.records == 0 or lane.tokens < share * clock):
            lane.read(tokens=share * clock, repeat=True)
    return clock
