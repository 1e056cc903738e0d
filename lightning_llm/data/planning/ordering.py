"""All choices that decide the order of a run's data. A stored run depends on each, so a change needs a new version."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import groupby, pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from lightning_llm.data.cache.prepared import TABLE_OVERHEAD
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.formats import is_packed, is_plain_text
from lightning_llm.data.hashing import Ints, even_keys
from lightning_llm.data.planning.packing import Layout
from lightning_llm.data.planning.plan import Plan, plan_window
from lightning_llm.data.planning.shards import Listing, Shard, cut_into_shards, lane_of, window_edges
from lightning_llm.data.planning.shuffle import needs_opening, spread, with_opening
from lightning_llm.data.sources.files import DataFile, extent_of

# The shards in a window, where the shuffle gains from small ones and where it does not.
_MANY, _FEW = 64, 8
# Every rank lists all shards, so those of a corpus of many terabytes grow.
_MOST_SHARDS = 200_000
# By default this many windows are in use at a time, but from 16 to 48 files.
_WINDOWS_IN_USE, _FEWEST_FILES, _MOST_FILES = 32, 16, 48
# Prepared bytes for each stored byte, at most as a rule. The order must not depend on what is measured.
_GROWTH, _GROWTH_IF_PACKED = 4, 12
# An opening is drawn from few files, so it is kept to this share of an epoch, and from an eighth to a whole window.
_OPENING = 1 / 160


class OrderSettings(NamedTuple):
    seed: int
    shuffle: bool
    window_size: int
    shuffle_buffer: int | None
    cache_limit: int | None
    """That with which the run began, if one was set."""
    holds_out: bool
    smallest_shard: int
    may_open: bool = True
    """Off, the first window is as even a sample as any, however many files it has to wait for."""


class Windows(NamedTuple):
    order: list[Shard]
    edges: list[int]


class Ordering:
    """Cuts a listing into shards and orders them. It knows the names and sizes of files, not where they lie."""

    version: ClassVar[int] = 3
    keeps_passes_apart: ClassVar[bool] = True
    """Whether a mix ends one pass over a source before it begins the next, within a window and across epochs."""

    def __init__(self, listing: Listing, settings: OrderSettings) -> None:
        self.settings, self.window_size = settings, settings.window_size
        self.seed = settings.seed if settings.shuffle else None
        self._size = sum(extent_of(file) for _, _, files in listing for file in files)
        self._large = -(-self.window_size // _FEW)
        small = max(self.window_size // _MANY, settings.smallest_shard, self._size // _MOST_SHARDS)
        self._small = min(small, self._large) if self._size > self.window_size else self._large
        # A mix's first window draws its quotas and held-out records, and a fair sample cannot come from a few files.
        draws = any(source.quota or (source.weight and settings.holds_out) for source, _, _ in listing)
        self._may_open = settings.may_open and not draws
        lanes: dict[str | None, list[DataFile]] = {}
        for source, label, files in listing:
            lanes.setdefault(lane_of(source, label), []).extend(files)
        self._spare = {lane: self._spare_room(files, len(lanes)) for lane, files in lanes.items()}
        self._overlaps = {lane: self._overlap(files, self._spare[lane]) for lane, files in lanes.items()}
        self.shards = self.cut(listing)
        self.lanes = _lanes_of(self.shards)

    def with_shards(self, shards: list[Shard]) -> "Ordering":
        """For the same files in other shards, as a change of the mix leaves them."""
        changed = copy(self)
        changed.shards, changed.lanes = shards, _lanes_of(shards)
        return changed

    def cut(self, listing: Listing) -> list[Shard]:
        def part_size(whole: Shard) -> int:
            is_spread = self._overlaps[whole.lane] > 0 or whole.size > 2 * self.window_size
            is_document = is_plain_text(whole.files[0].name) and whole.source.sample_by == "document"
            return self._small if is_spread and not is_document else self._large

        return cut_into_shards(listing, self._small, part_size)

    def overlap(self, lane: Sequence[Shard]) -> float:
        """How much of a lane's files may be begun and not yet trained on, besides a window and one file."""
        return self._overlaps[lane[0].lane] if self.settings.shuffle else 0

    def windows(self, epoch: int) -> Windows:
        """The shards of an epoch without weights or quotas. Within a window they are in file order."""
        return self._windows(*self._order(self.shards, epoch))

    def rest_of_windows(self, epoch: int, pending: Callable[[list[Shard]], list[Shard]]) -> Windows:
        """As `windows`, of the shards that `pending` picks from the epoch's order."""
        return self._windows(pending(self._order(self.shards, epoch)[0]), 0)

    def _windows(self, order: list[Shard], opening: int) -> Windows:
        edges = [0] * bool(opening) + [opening + edge for edge in window_edges(order[opening:], self.window_size)]
        return Windows([shard for a, b in pairwise(edges) for shard in in_file_order(order[a:b])], edges)

    def lap(self, lane: Sequence[Shard], epoch: int, lap: int) -> list[Shard]:
        """One pass over a lane of a mix. Within a group its shards are in file order."""
        order, group = self._order(lane, epoch, lap, lane[0].number)[0], self.group(lane)
        return [shard for start in range(0, len(order), group) for shard in in_file_order(order[start : start + group])]

    def rows(self, count: int, *purpose: object) -> Ints:
        """The order in which a group's records are taken. Any number of the first are an even sample."""
        if self.seed is None:
            return np.arange(count)
        return np.argsort(even_keys(count, self.seed, "rows", *purpose), kind="stable")

    def first_window_of_mix(self, epoch: int) -> float:
        """Its size, which keeps it within each lane's opening."""
        has_opening = any(self._order(lane, epoch, 0, lane[0].number)[1] for lane in self.lanes)
        return self._opening_size / 2 if has_opening else self.window_size

    def group(self, lane: Sequence[Shard]) -> int:
        """How many of a lane's shards are drawn from together. A quota may end in its first group."""
        if not self.settings.shuffle:
            return 1
        spare = self._spare[lane[0].lane] / 2
        wanted = min(max(spare, self._large), self.window_size) if lane[0].source.quota else self._large / 2
        return _count_of(lane, wanted)

    def share_of_sample(self, lane: Sequence[Shard]) -> int:
        """How many of a lane's shards give records to hold out, if those suffice."""
        return max(self.group(lane), _count_of(lane, self.window_size / len(self.lanes)))

    def sample(self) -> tuple[list[Shard], Windows]:
        """The shards that train before any record is held out, and the windows to draw those records from.

        So the first step need not wait for the many files of a fair sample.
        """
        order, edges = self.windows(0)
        if self.settings.shuffle:
            is_late = self._order(self.shards, 0)[1] > 0
            return (order[: edges[1]], Windows(order, edges[1:])) if is_late else ([], Windows(order, edges))
        if len(edges) == 2 or not self._overlaps[None]:
            return [], Windows(order, edges)
        # In file order the first window trains at once too, and any other shard may give records.
        later = spread(self.shards, self._overlaps[None], self.settings.seed, "sample")
        later = [shard for shard in later if shard.number >= edges[1]]
        return order[: edges[1]], Windows(later, window_edges(later, self.window_size))

    def arrange(self, numbers: Ints) -> Ints:
        """Shards or records that have been drawn, in file order, so that no result depends on where files are cut."""
        return np.sort(numbers)

    def draw(self, hashes: Hashes, rows: Ints) -> Ints:
        """Rows in the order in which they are held out. Any number of the first are an even sample."""
        return np.sort(rows)[np.argsort(even_keys(len(rows), self.settings.seed, "held out"), kind="stable")]

    def plan(self, layout: Layout, batches_per_step: int, seed: int | None, is_last: bool, rounds: Ints | None) -> Plan:
        return plan_window(layout, batches_per_step, seed, is_last=is_last, rounds=rounds)

    @property
    def _opening_size(self) -> float:
        return min(max(self._size * _OPENING, self._large), self.window_size)

    def _order(self, lane: Sequence[Shard], *purpose: object) -> tuple[list[Shard], int]:
        """The order, and how many of its shards are an opening: a short window that needs only a few files."""
        if self.seed is None:
            return list(lane), 0
        order, share = spread(lane, self.overlap(lane), self.seed, *purpose), self.window_size / len(self.lanes)
        if self._may_open and self.overlap(lane) and self._size > self.window_size and needs_opening(order, share):
            return with_opening(order, share, self._opening_size)
        return order, 0

    def _spare_room(self, files: Sequence[DataFile], lanes: int) -> float:
        """The bytes of a lane's files that the cache can hold beyond the least that it must."""
        if self.settings.cache_limit is None:
            return np.inf
        growth = _GROWTH_IF_PACKED if any(is_packed(file.name) for file in files) else _GROWTH
        room = self.settings.cache_limit / (growth + TABLE_OVERHEAD / self._small) - 2 * self.window_size
        return max(0.0, room / lanes - 2 * max(map(extent_of, files)))

    def _overlap(self, files: Sequence[DataFile], spare: float) -> float:
        if self.settings.shuffle_buffer is not None:
            return max(0, self.settings.shuffle_buffer - self.window_size)
        # The size of the file that a byte lies in, on average: many small files do not hide a few large ones.
        typical = sum(extent_of(file) ** 2 for file in files) / max(sum(map(extent_of, files)), 1)
        wanted = min(max(_WINDOWS_IN_USE * self.window_size, _FEWEST_FILES * typical), _MOST_FILES * typical)
        return max(0, min(wanted - self.window_size, spare))


def in_file_order(shards: Sequence[Shard]) -> list[Shard]:
    return sorted(shards, key=lambda shard: shard.number)


def _lanes_of(shards: Sequence[Shard]) -> list[list[Shard]]:
    mixed = groupby((shard for shard in shards if shard.lane is not None), key=lambda shard: shard.lane)
    plain = [shard for shard in shards if shard.lane is None]
    return [list(own) for _, own in mixed] + ([plain] if plain else [])


def _count_of(lane: Sequence[Shard], size: float) -> int:
    """How many of a lane's shards have about `size` bytes."""
    return max(1, round(size * len(lane) / sum(shard.size for shard in lane)))
