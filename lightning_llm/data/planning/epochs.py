"""How an epoch is cut into windows: by `EachOnce`, or by `Mix` when sources have weights or quotas.

In a mix each such source is a lane, and all others together are one. A lane is read pass after pass, each in a new
order. A window takes the same share of what every lane still owes the epoch. That share is estimated from the shards in
hand, so no source is read just to count it, and the epoch's last window settles every account exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.backlog import Backlog, LaneEnd
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.demand import Demand, FixedDemand, ScheduledDemand
from lightning_llm.data.planning.lanes import Lane
from lightning_llm.data.planning.ordering import Ordering, Windows
from lightning_llm.data.planning.rounds import shares_given
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.planning.window import Window
from lightning_llm.data.selection import Selector
from lightning_llm.data.sources.source import is_mixed
from lightning_llm.data.stats import DataStats
from lightning_llm.data.weights import in_tokens, shares_over_run
from lightning_llm.errors import UserError

_TURNS_TO_SETTLE = 5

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
    lanes: Sequence[LaneEnd]
    places: tuple[int, ...] = ()
    due: tuple[float, ...] = ()
    carried: tuple[tuple[int, ...], ...] = ()
    """With `places` and `due`, what the next `WindowStart` has under these names."""


@dataclass(frozen=True)
class EachOnce:
    ordering: Ordering

    def take(self, start: WindowStart, selector: Selector, backlog: Backlog | None) -> Taken:
        """With a `backlog`, the epoch has only what that holds."""
        if backlog is None:
            order, edges = self.ordering.windows(start.epoch)
        else:
            order, edges = self.ordering.rest_of_windows(start.epoch, backlog.pending)
        number, done = (start.window - backlog.window, backlog.done) if backlog else (start.window, 0.0)
        rests = backlog.rests if backlog else {}
        first, stop = edges[number : number + 2]
        kept = selector.keep(order, first, stop, rests)
        stats = [
            (shard.label, left_out + DataStats(len(selection.rows), int(selection.lengths.sum())))
            for shard, (selection, left_out, _) in zip(order[first:stop], kept, strict=True)
        ]
        sizes = list(accumulate(shard.size for shard in order))
        done = 1.0 if stop == len(order) else done + (1 - done) * sizes[stop - 1] / sizes[-1]
        return Taken(
            Window([each.selection for each in kept]), stats, done, [LaneEnd(None, order, 0, order[stop:], rests)]
        )

    def openings(self) -> Iterator[list[Stretch]]:
        """All shards, in groups, as the first epoch meets them."""
        return _stretches(self.ordering.windows(0))

    def sample(self) -> Sample:
        trained, windows = self.ordering.sample()
        return Sample(trained, _stretches(windows))


class Mix:
    def __init__(self, ordering: Ordering) -> None:
        self.ordering = ordering
        sources = [shards[0].source for shards in ordering.lanes]
        if any(source.weight for source in sources) and (bare := [s for s in sources if not is_mixed(s)]):
            raise UserError(f"{bare[0]} has no weight, but other sources have one. Give it a weight or a quota.")
        self._weights = [in_tokens(source.weight, None, source) for source in sources if source.weight]
        is_scheduled = any(isinstance(weight, list) for weight in self._weights)
        self._schedule = shares_over_run(self._weights) if is_scheduled else None

    def take(self, start: WindowStart, selector: Selector, backlog: Backlog | None) -> Taken:
        ordering, (began, *places) = self.ordering, start.places or [0]
        lanes = [
            Lane(shards, ordering, start.epoch, selector, places[4 * number : 4 * number + 4], backlog, carried)
            for number, (shards, carried) in enumerate(zip_longest(ordering.lanes, start.carried, fillvalue=()))
        ]
        weighted, demand = [lane for lane in lanes if lane.source.weight], self._demand(start, began, 1)
        span = _span(weighted, demand, began)
        asked = {lane: demand.within(number, span) for number, lane in enumerate(weighted)}
        size = ordering.window_size if start.window else ordering.first_window_of_mix(start.epoch)
        windows = max(1, math.ceil(sum(_owed_bytes(lane, asked.get(lane, 0)) for lane in lanes) / size))
        others = sum(_read_share(lane, windows) for lane in lanes if not lane.source.weight)
        for _ in range(_TURNS_TO_SETTLE if others and self._schedule else 0):
            # Quotas move the run on too, which shortens what is left of the schedule, and so adds to their part of it.
            demand = self._demand(start, began, 1 + others * windows / max(span, 1))
            span = _span(weighted, demand, began)
        clock = _read_by_weight(weighted, demand, began, math.ceil(span / windows) if windows > 1 else math.inf)
        last = all(_has_given_all(lane) for lane in lanes if not lane.source.weight) and not _awaited(
            weighted, demand, clock
        )
        for lane in lanes if last else ():
            lane.close_quota()
        return Taken(
            Window.interleaved([lane.selections for lane in lanes], self._rounds(start, lanes, demand, clock)),
            [entry for lane in lanes for entry in lane.stats],
            1.0 if last else start.done + (1 - start.done) / windows,
            [lane.end() for lane in lanes],
            (clock, *(number for lane in lanes for number in (lane.visit, lane.row, lane.records, lane.tokens))),
            demand.due(clock),
            tuple(lane.unfinished() for lane in lanes) if last else start.carried,
        )

    def _demand(self, start: WindowStart, clock: int, pace: float) -> Demand:
        if self._schedule is None:
            return FixedDemand(self._weights)
        return ScheduledDemand(*self._schedule, start.tokens, clock, start.due, pace)

    def _rounds(self, start: WindowStart, lanes: Sequence[Lane], demand: Demand, clock: int) -> Ints | None:
        """The round of each lane's records in turn, if the window has several."""
        seed, weighted = self.ordering.seed, [lane for lane in lanes if lane.source.weight]
        by_passes = self.ordering.keeps_passes_apart and seed is not None
        ends, times = [demand.turns(clock)], []
        for number, lane in enumerate(lanes):
            middles, passes = shares_given(lane.selections, seed, start.epoch, start.window, number)
            if lane in weighted:
                middles, passes = (demand.moments(weighted.index(lane), clock, each) for each in (middles, passes))
            times.append(middles)
            ends += [passes, np.zeros(int(lane.opens_lap and len(middles) > 0))] if by_passes else []
        cuts = np.unique(np.concatenate(ends))
        return cuts.searchsorted(np.concatenate(times), "right") if len(cuts) else None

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


def _read_share(lane: Lane, windows: int) -> int:
    """Read one window's share of what a lane without a weight still owes. Gives its tokens."""
    before = lane.tokens
    if lane.source.quota:
        lane.read(records=lane.records + math.ceil((lane.source.quota - lane.records) / windows), repeat=True)
    else:
        lane.read(tokens=lane.tokens + lane.unseen_tokens() / windows if windows > 1 else math.inf, repeat=False)
    return lane.tokens - before


def _has_given_all(lane: Lane) -> bool:
    return lane.records == lane.source.quota if lane.source.quota else lane.seen_once


def _awaited(weighted: Sequence[Lane], demand: Demand, clock: float) -> list[int]:
    """The sources that the epoch waits for: those that have not been seen once, and have weight to come."""
    return [n for n, lane in enumerate(weighted) if not lane.seen_once and demand.clock(n, math.inf) > clock]


def _span(weighted: Sequence[Lane], demand: Demand, clock: int) -> float:
    """About how far the clock must still move in this epoch."""
    return max((demand.span(n, weighted[n].unseen_tokens()) for n in _awaited(weighted, demand, clock)), default=0)


def _read_by_weight(weighted: Sequence[Lane], demand: Demand, clock: int, step: float) -> int:
    """Move the clock, the epoch's tokens by weight, on by `step`, or only until the epoch waits for no source."""
    unseen = _awaited(weighted, demand, clock)
    for number in unseen:
        weighted[number].read(tokens=demand.tokens(number, clock + step), repeat=False)
    if _awaited(weighted, demand, clock + step):
        clock += int(step)
    else:
        ends = (demand.clock(n, weighted[n].tokens if weighted[n].seen_once else math.inf) for n in unseen)
        clock = max([clock, *map(math.floor, ends)])
    for number, lane in enumerate(weighted):
        if lane.seen_once and (lane.records == 0 or lane.tokens < demand.tokens(number, clock)):
            lane.read(tokens=demand.tokens(number, clock), repeat=True)
    return clock
