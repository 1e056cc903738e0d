"""A corpus: sources as a series of windows of the records that are kept."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_llm.console import say
from lightning_llm.data.cache.building import folder_of
from lightning_llm.data.cache.eviction import NoRoom
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cache.sizing import cache_needed
from lightning_llm.data.dedup import Hashes, Ledger, LedgerIncomplete
from lightning_llm.data.encoding import Encoder, JoinsRecords, RefersToFiles
from lightning_llm.data.hashing import digest
from lightning_llm.data.holdout import HeldOut, Pool
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.epochs import EachOnce, Mix, Stretch
from lightning_llm.data.planning.ordering import Ordering, OrderSettings
from lightning_llm.data.planning.shards import Listing
from lightning_llm.data.planning.window import Window
from lightning_llm.data.selection import Selector
from lightning_llm.data.sizes import format_size, parse_size
from lightning_llm.data.sources.files import extent_of, name_in_run
from lightning_llm.data.sources.listing import DATA_FILES, Finder, Listed, join_single_files, list_sources
from lightning_llm.data.sources.source import Sources, as_sources, is_mixed, is_remote, reading_of
from lightning_llm.data.stats import DataStats, add_up, describe, total
from lightning_llm.errors import UserError, require_positive, require_share

# Below this, preparing a window from local files takes less time than starting a process to do it.
_WORTH_A_PROCESS = 8_000_000
_SMALLEST_SHARD = 256
_BYTES_FOR_A_TOKEN_OF_A_CHUNK = 32


@dataclass(frozen=True)
class CorpusOptions:
    """The settings that all tasks share. `TaskDataModule` explains each."""

    seed: int
    shuffle: bool
    dedup: bool
    window_size: int
    cache_dir: str | os.PathLike[str] | None
    max_bad_fraction: float
    val_size: int | None = None
    cache_limit: int | None = field(default=None, kw_only=True)
    shuffle_buffer: int | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "CorpusOptions":
        """The options among a public constructor's arguments, which give sizes as people write them."""
        given = {each.name: arguments.get(each.name) for each in fields(cls)}
        sized = "window_size", "cache_limit", "shuffle_buffer"
        sizes = {name: parse_size(name, arguments[name]) for name in sized if arguments[name] is not None}
        settings: dict[str, Any] = given | sizes | {"val_size": given["val_size"] or None}
        return cls(**settings)

    def __post_init__(self) -> None:
        require_positive(val_size=self.val_size)
        require_share(max_bad_fraction=self.max_bad_fraction)

    def cache(self) -> Cache:
        return Cache(self.cache_dir, self.cache_limit)

    def for_ordering(self, encoder: Encoder) -> OrderSettings:
        # Each shard ends with a short chunk, so it should hold several.
        smallest = _BYTES_FOR_A_TOKEN_OF_A_CHUNK * encoder.room if isinstance(encoder, JoinsRecords) else 0
        sizes = self.window_size, self.shuffle_buffer, self.cache_limit
        return OrderSettings(self.seed, self.shuffle, *sizes, self.val_size is not None, max(smallest, _SMALLEST_SHARD))

    def for_evaluation(self) -> "CorpusOptions":
        return replace(self, shuffle=False, dedup=False, val_size=None, shuffle_buffer=self.window_size)


class OpenWindow(NamedTuple):
    window: Window
    following: WindowStart
    """The start of the next window, which is in the next epoch if this window is the last of its own."""
    stats: dict[str, DataStats]
    """Each source's counts for the epoch so far, this window included."""
    share: tuple[float, float]
    """How much of the epoch is done when the window begins and when it ends."""


class Corpus:
    """Reads nothing until a window is opened.

    What later windows must know of earlier ones, the ledger and the held-out records, goes into `state_folder`.
    A corpus of one window writes nothing there.
    """

    def __init__(
        self,
        listing: Sequence[Listed],
        encoder: Encoder,
        options: CorpusOptions,
        state_folder: Path,
        ordering: Callable[[Listing, OrderSettings], Ordering] = Ordering,
    ) -> None:
        self.options = options
        self.state_folder = state_folder
        self.preparer = Preparer(encoder, options.cache())
        self._listing = join_single_files(listing)
        self.ordering = ordering(self._listing, options.for_ordering(encoder))
        self.shards = self.ordering.shards
        mixed = any(is_mixed(entry.source) for entry in listing)
        self.epochs: Mix | EachOnce = (Mix if mixed else EachOnce)(self.ordering)
        self.is_one_window = not mixed and round(sum(shard.size for shard in self.shards)) <= options.window_size
        self._room_checked = False
        self.room_for_others = 0
        """The bytes that validation data takes of the cache while this corpus is in use."""

    def room_needed(self) -> int:
        return cache_needed(self.ordering, self.preparer) + self.room_for_others

    @classmethod
    def of(
        cls, sources: Sources, encoder: Encoder, options: CorpusOptions, state_folder: Path, finder: Finder = DATA_FILES
    ) -> "Corpus":
        return cls(list_sources(as_sources(sources), options.cache(), {}, finder), encoder, options, state_folder)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "held_out"}

    @cached_property
    def listing_digest(self) -> str:
        """A digest of what the order of the data depends on. Moving the files does not change it."""
        listing = self._listing
        return digest([(reading_of(s), [(name_in_run(f), extent_of(f)) for f in files]) for s, _, files in listing])

    @property
    def mix(self) -> dict[str, list[float | None]]:
        mixed = [entry.source for entry in self._listing] if isinstance(self.epochs, Mix) else []
        return {name: [getattr(source, name) for source in mixed] for name in ("weight", "quota")}

    def version_digest(self) -> str:
        """Changes whenever a file is written to."""
        return digest([file.stamp for entry in self._listing for file in entry.files])

    def is_worth_prefetching(self) -> bool:
        stored = min(self.options.window_size, sum(shard.size for shard in self.shards))
        return not self.is_one_window and (stored > _WORTH_A_PROCESS or any(is_remote(s.source) for s in self.shards))

    @cached_property
    def folders(self) -> str:
        """A digest of where the files lie, if records name other files. They do so by a path that ends with a move."""
        files = (file for entry in self._listing for file in entry.files)
        folders = set(map(folder_of, files)) if isinstance(self.preparer.encoder, RefersToFiles) else set()
        return digest(sorted(folders))[:16] if any(folders) else ""

    @cached_property
    def held_out(self) -> HeldOut | None:
        if self.options.val_size is None:
            return None
        encoder = self.preparer.encoder
        path = self.state_folder / f"held_out{self.folders and '-' + self.folders}.arrow"
        if (held_out := HeldOut.load(path, encoder.key)) is None:
            with self._explaining_room():
                room = encoder.room if isinstance(encoder, JoinsRecords) else None
                first_window, openings = self.epochs.sample()
                trained = Hashes.join(shard.hashes for shard in self.preparer.open(first_window))
                candidates = self._candidates(openings, bool(len(trained)))
                held_out = HeldOut.choose(candidates, self.options.val_size, self.ordering.draw, room, trained)
            if not self.is_one_window:
                held_out.save(path, encoder.key)
        return held_out

    def open(self, start: WindowStart) -> OpenWindow:
        ledger = self._ledger(start)
        is_first = self.options.val_size is not None and (start.epoch, start.window) == (0, 0)
        is_early = is_first and bool(self.epochs.sample().trained)
        selector = Selector(self.preparer, ledger, lambda: None if is_early else self.held_out)
        with self._explaining_room():
            window, counted, done, places = self.epochs.take(start, selector)
        window.holds = selector.holds
        by_source = add_up(start.tallies, counted)
        total(by_source).require_few_malformed(self.options.max_bad_fraction)
        entries = 0
        if ledger is not None and not self.is_one_window:
            ledger.save()
            entries = ledger.count
        if done < 1:
            following = WindowStart(start.epoch, start.window + 1, entries, by_source, done, places)
        else:
            self._require_records(total(by_source))
            following = WindowStart(start.epoch + 1, 0, entries)
        return OpenWindow(window, following, by_source, (start.done, done))

    def epoch(self) -> Iterator[OpenWindow]:
        """The windows of the first epoch."""
        start = WindowStart()
        while start.epoch == 0:
            yield (opened := self.open(start))
            start = opened.following

    @contextmanager
    def _explaining_room(self) -> Iterator[None]:
        """The first window shows how large prepared data gets, and so what the whole run will need."""
        needed = 0
        try:
            yield
        except NoRoom as error:
            needed = error.needed
        if needed or (not self._room_checked and not self.is_one_window):
            self._room_checked = True
            needed = max(needed, self.room_needed())
            with self.preparer.cache.writing():
                limit = self.preparer.cache.evictor.limit()
            if needed > limit:
                # A little more is named, since the next start may judge by other shards.
                advice = f", or lower window_size from {(window := format_size(self.options.window_size))}"
                if any(map(self.ordering.overlap, self.ordering.lanes)):
                    advice += f", or take fewer files at a time with a shuffle_buffer as low as {window}"
                raise NoRoom(limit, int(needed * 1.1), advice)

    def _candidates(self, openings: Iterable[list[Stretch]], has_records: bool) -> Iterator[Pool]:
        """The shards to hold records out of. Bad input is refused here, before it can look like too few records."""
        selector, stats = Selector(self.preparer, None, lambda: None), DataStats()
        for stretches in openings:
            found = []
            for order, start, stop in stretches:
                ready = dict(zip((s.number for s in order[start:stop]), selector.open(order, start, stop), strict=True))
                for shard in (self.shards[number] for number in self.ordering.arrange(np.array(list(ready)))):
                    label = shard.label if shard.source.name or is_mixed(shard.source) else "held_out"
                    found.append((label, ready[shard.number]))
            stats = sum((ready.remarks() + DataStats(len(ready)) for _, ready in found), stats)
            stats.require_few_malformed(self.options.max_bad_fraction)
            yield found
        if not has_records:
            self._require_records(stats)

    def _ledger(self, start: WindowStart) -> Ledger | None:
        if not self.options.dedup:
            return None
        try:
            return Ledger(self.state_folder, start.ledger_entries)
        except LedgerIncomplete:
            say(f"The hashes of the documents seen so far are not in {self.state_folder}. Reading those again.")
            replay = WindowStart()
            while replay.ledger_entries < start.ledger_entries:
                replay = self.open(replay).following
            return Ledger(self.state_folder, start.ledger_entries)

    def _require_records(self, stats: DataStats) -> None:
        if stats.records_kept == 0:
            paths = ", ".join(str(entry.source) for entry in self._listing[:3])
            first = next((f" The first is {places[0]}" for places in stats.examples.values()), "")
            why = f"all were dropped ({describe(stats.dropped)}).{first}" if stats.dropped else "it is empty."
            raise UserError(f"No record of {paths} is left to use: {why}")
