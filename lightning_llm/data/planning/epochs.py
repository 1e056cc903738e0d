"""How an epoch is cut into windows: by `EachOnce`, or by `Mix` when sources have weights or quotas.

In a mix each such source is a lane, and all others together are one. A lane is read pass after pass, each in a new
order. A window takes the same share of what every lane still owes the epoch. That share is estimated from the shards in
hand, so no source is read just to count it, and the epoch's last window settles every account exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.lanes import Lane
from lightning_llm.data.planning.ordering import Ordering, Windows
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.planning.window import Window
from lightning_llm.data.selection import Selector
from lightning_llm.data.sources.source import is_mixed
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError

Stretch = tuple[Sequence[Shard], int, int]
"""Shards in an epoch's order, and the start and stop of some of them."""


class Sample(NamedTuple):
    """Where held-out records come from."""

    trained: list[Shard]
    """The first window, if it trains before they are drawn."""
    openings: Iterator[list[Stretch]]


class Taken(NamedTuple):
    window: Window
    stats: list[tuple[str, DataStats]]
    done: float
    """The share of the epoch that is done after this window: exactly 1 after the last."""
    places: tuple[int, ...] = ()
    """How far each source of a mix has been read, for the next `WindowStart`."""


@dataclass(frozen=True)
class EachOnce:
    ordering: Ordering

    def take(self, start: WindowStart, selector: Selector) -> Taken:
        order, edges = self.ordering.windows(start.epoch)
        first, stop = edges[start.window : start.window + 2]
        kept = selector.keep(order, first, stop)
        stats = [
            (shard.label, left_out + DataStats(len(selection.rows), int(selection.lengths.sum())))
            for shard, (selection, left_out, _) in zip(order[first:stop], kept, strict=True)
        ]
        sizes = list(accumulate(shard.size for shard in order))
        return Taken(Window([each.selection for each in kept]), stats, sizes[stop - 1] / sizes[-1])

    def openings(self) -> Iterator[list[Stretch]]:
        """All shards, in groups, as the first epoch meets them."""
        return _stretches(self.ordering.windows(0))

    def sample(self) -> Sample:
        trained, windows = self.ordering.sample()
        return Sample(trained, _stretches(windows))


@dataclass(frozen=True)
class Mix:
    ordering: Ordering

    def __post_init__(self) -> None:
        sources = [shard.source for shard in self.ordering.shards]
        if any(source.weight for source in sources) and (bare := [s for s in sources if not is_mixed(s)]):
            raise UserError(f"{bare[0]} has no weight, but other sources have one. Give it a weight or a quota.")

    def take(self, start: WindowStart, selector: Selector) -> Taken:
        ordering = self.ordering
        clock, *places = start.places or [0] * (1 + 4 * len(ordering.lanes))
        lanes = [
            Lane(shards, ordering, start.epoch, selector, places[4 * number : 4 * number + 4])
            for number, shards in enumerate(ordering.lanes)
        ]
        weighted = [lane for lane in lanes if lane.source.weight]
        whole = sum(lane.source.weight or 0 for lane in weighted)
        shares = {lane: (lane.source.weight or 0) / whole for lane in weighted}
        span = max((lane.unseen_tokens() / share for lane, share in shares.items()), default=0)
        size = ordering.window_size if start.window else ordering.first_window_of_mix(start.epoch)
        windows = max(1, math.ceil(sum(_owed_bytes(lane, shares.get(lane, 0) * span) for lane in lanes) / size))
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
        ordering = self.ordering
        laps = [(ordering.lap(lane, 0, 0), ordering.share_of_sample(lane)) for lane in ordering.lanes]
        for turn in range(max(-(-len(order) // count) for order, count in laps)):
            yield [(order, turn * n, min((turn + 1) * n, len(order))) for order, n in laps if turn * n < len(order)]

    def sample(self) -> Sample:
        return Sample([], self.openings())


def _stretches(windows: Windows) -> Iterator[list[Stretch]]:
    return ([(windows.order, first, stop)] for first, stop in pairwise(windows.edges))


def _owed_bytes(lane: Lane, tokens_by_weight: float) -> float:
    """About how much of its files a lane must still read in this epoch."""
    if lane.source.quota:
        owed = lane.source.quota - lane.records
        return owed / lane.per_byte()[0] if owed else 0
    owed_tokens = tokens_by_weight if lane.source.weight else lane.unseen_tokens()
    return owed_tokens / lane.per_byte()[1] if owed_tokens else 0


def _read_by_weight(shares: dict[Lane, float], clock: int, step: float) -> int:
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
