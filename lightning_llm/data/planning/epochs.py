"""How an epoch is cut into windows when every record comes once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.shards import Shard, epoch_order, window_edges
from lightning_llm.data.planning.window import Window
from lightning_llm.data.selection import Selector
from lightning_llm.data.stats import DataStats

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
