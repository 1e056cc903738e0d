"""A corpus: sources as a series of windows of the records that are kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_llm.console import say
from lightning_llm.data.cache.building import folder_of
from lightning_llm.data.cache.eviction import NoRoom
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cache.sizing import cache_needed
from lightning_llm.data.cleaning.ledger import Ledger, LedgerIncomplete
from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.encoding import Encoder, JoinsRecords, RefersToFiles
from lightning_llm.data.hashing import digest
from lightning_llm.data.holdout import HeldOut, Pool
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.backlog import Backlog, Outlook
from lightning_llm.data.planning.cursor import WindowStart, first_cursor
from lightning_llm.data.planning.epochs import EachOnce, Mix, Stretch
from lightning_llm.data.planning.ordering import Ordering, OrderSettings
from lightning_llm.data.planning.shards import Listing
from lightning_llm.data.planning.stages import Stage
from lightning_llm.data.planning.window import Window
from lightning_llm.data.selection import Pair, Selector
from lightning_llm.data.sizes import format_size
from lightning_llm.data.sources.files import extent_of, name_in_run
from lightning_llm.data.sources.listing import DATA_FILES, Finder, Listed, join_single_files, list_sources
from lightning_llm.data.sources.source import Sources, as_sources, is_mixed, is_remote, reading_of
from lightning_llm.data.stats import DataStats, add_up, describe, total
from lightning_llm.errors import UserError

# Below this, preparing a window from local files takes less time than starting a process to do it.
_WORTH_A_PROCESS = 8_000_000


class OpenWindow(NamedTuple):
    window: Window
    following: WindowStart
    """The start of the next window, which is in the next epoch if this window is the last of its own."""
    stats: dict[str, DataStats]
    """Each source's counts for the epoch so far, this window included."""
    share: tuple[float, float]
    """How much of the epoch is done when the window begins and when it ends."""
    outlook: Outlook
    pairs: Sequence[Pair]
    """Some of the records that were dropped as near copies."""


class Corpus:
    """Reads nothing until a window is opened.

    What later windows must know of earlier ones, the ledger and the held-out records, goes into `state_folder`.
    A corpus of one window writes there only when it is told to `remember`. `stages` are those since the run's first.
    """

    def __init__(
        self,
        listing: Sequence[Listed],
        encoder: Encoder,
        options: CorpusOptions,
        state_folder: Path,
        ordering: Callable[[Listing, OrderSettings], Ordering] = Ordering,
        screen: Screen | None = None,
        stages: Sequence[Stage] = (),
    ) -> None:
        if screen and screen.signs and isinstance(encoder, RefersToFiles):
            raise UserError(
                "dedup is near, which compares text alone, but these records have images or audio. Set it to true."
            )
        self.options = options
        self.state_folder = state_folder
        self.preparer = Preparer(encoder, options.cache(), screen)
        self.listing = join_single_files(listing)
        self.ordering = ordering(self.listing, options.for_ordering(encoder))
        if stages:
            self.ordering = self.ordering.with_shards(stages[-1].shards(self.listing))
        self._backlog = stages[-1].backlog if stages else None
        self.beginning = first_cursor(stages[-1] if stages else None).start
        """The first window of the run, or the first since its mix changed."""
        self._branches = [(stage.backlog.ledger_entries, stage.branch) for stage in stages if stage.backlog]
        self.inherited_held_out = self._backlog.held_out if self._backlog else ""
        """The file of the records that were held out before the mix changed."""
        self.shards = self.ordering.shards
        mixed = any(is_mixed(entry.source) for entry in listing)
        self.epochs: Mix | EachOnce = (Mix if mixed else EachOnce)(self.ordering)
        is_small = round(sum(shard.size for shard in self.shards)) <= options.window_size
        self.is_one_window = is_small and not mixed and not stages
        self._lone_ledger: Ledger | None = None
        self._extents: dict[int, list[int]] = {}
        self._room_checked = False
        self.room_for_others = 0
        """The bytes that validation data takes of the cache while this corpus is in use."""

    def room_needed(self) -> int:
        return cache_needed(self.ordering, self.preparer) + self.room_for_others

    @classmethod
    def of(
        cls,
        sources: Sources,
        encoder: Encoder,
        options: CorpusOptions,
        state_folder: Path,
        finder: Finder = DATA_FILES,
        screen: Screen | None = None,
    ) -> "Corpus":
        listing = list_sources(as_sources(sources), options.cache(), {}, finder)
        return cls(listing, encoder, options, state_folder, screen=screen)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "held_out"} | {"_lone_ledger": None}

    @cached_property
    def listing_digest(self) -> str:
        """A digest of what the order of the data depends on. Moving the files does not change it."""
        listing = self.listing
        return digest([(reading_of(s), [(name_in_run(f), extent_of(f)) for f in files]) for s, _, files in listing])

    @property
    def mix(self) -> dict[str, list[Any]]:
        mixed = [entry.source for entry in self.listing] if isinstance(self.epochs, Mix) else []
        return {name: [getattr(source, name) for source in mixed] for name in ("weight", "quota")}

    def version_digest(self) -> str:
        """Changes whenever a file is written to."""
        return digest([file.stamp for entry in self.listing for file in entry.files])

    def is_worth_prefetching(self) -> bool:
        stored = min(self.options.window_size, sum(shard.size for shard in self.shards))
        return not self.is_one_window and (stored > _WORTH_A_PROCESS or any(is_remote(s.source) for s in self.shards))

    @cached_property
    def folders(self) -> str:
        """A digest of where the files lie, if records name other files. They do so by a path that ends with a move."""
        files = (file for entry in self.listing for file in entry.files)
        folders = set(map(folder_of, files)) if isinstance(self.preparer.encoder, RefersToFiles) else set()
        return digest(sorted(folders))[:16] if any(folders) else ""

    @cached_property
    def held_out(self) -> HeldOut | None:
        if self.options.val_size is None:
            return None
        encoder, path = self.preparer.encoder, self.state_folder / self._held_out_name
        if (held_out := HeldOut.load(path, None if self.inherited_held_out else encoder.key)) is None:
            if self.inherited_held_out:
                raise self._lost("held-out records")
            with self._explaining_room():
                room = encoder.room if isinstance(encoder, JoinsRecords) else None
                first_window, openings = self.epochs.sample()
                early = self.preparer.open(first_window)
                pools, draw = self._candidates(openings, any(map(len, early))), self.ordering.draw
                held_out = HeldOut.choose(pools, self.options.val_size, draw, room, early, self.options.matcher)
            if not self.is_one_window:
                held_out.save(path, encoder.key)
        return held_out

    def open(self, start: WindowStart) -> OpenWindow:
        ledger = self._ledger(start)
        backlog = self._backlog if self._backlog and self._backlog.epoch == start.epoch else None
        is_first = self.options.val_size is not None and (start.epoch, start.window) == (0, 0) and not backlog
        is_early = is_first and bool(self.epochs.sample().trained)
        selector = Selector(self.preparer, ledger, lambda: None if is_early else self.held_out, self.options.matcher)
        with self._explaining_room():
            window, counted, done, lanes, places, due, carried = self.epochs.take(start, selector, backlog)
        window.holds, by_source = selector.holds, add_up(start.tallies, counted)
        self._extents |= selector.extents
        total(by_source).require_few_malformed(self.options.max_bad_fraction)
        if self.is_one_window:
            self._lone_ledger = self._lone_ledger or ledger
        elif ledger is not None:
            ledger.save(self.state_folder)
        entries, tokens = (
            0 if self.is_one_window or not ledger else ledger.count,
            start.tokens + int(window.lengths.sum()),
        )
        following = WindowStart(start.epoch, start.window + 1, entries, by_source, done, places, tokens, due, carried)
        outlook = Outlook(self._empty_backlog(following), lanes, self._extents, self.shards)
        if done >= 1:
            if backlog is None and not any(start.carried):
                self._require_records(total(by_source))
            following = WindowStart(start.epoch + 1, 0, entries, tokens=tokens, carried=carried)
        return OpenWindow(window, following, by_source, (start.done, done), outlook, selector.pairs)

    def epoch(self) -> Iterator[OpenWindow]:
        """The windows from the `beginning` to the end of that epoch."""
        start = first = self.beginning
        while start.epoch == first.epoch:
            yield (opened := self.open(start))
            start = opened.following

    def remember(self) -> None:
        """For a checkpoint: write what a corpus of one window keeps in memory. A change of its mix will need it."""
        if self.is_one_window and self._lone_ledger is not None:
            self._lone_ledger.save(self.state_folder)
        held_out, path = vars(self).get("held_out"), self.state_folder / self._held_out_name
        if self.is_one_window and held_out is not None and not path.exists():
            held_out.save(path, self.preparer.encoder.key)

    @property
    def _held_out_name(self) -> str:
        return self.inherited_held_out or f"held_out{self.folders and '-' + self.folders}.arrow"

    def _empty_backlog(self, start: WindowStart) -> Backlog:
        encoder = self.preparer.encoder
        entries = self._lone_ledger.count if self._lone_ledger else start.ledger_entries
        room = encoder.room if isinstance(encoder, JoinsRecords) else 1
        return Backlog(
            start.epoch, start.window, start.done, start.tokens, entries, self._held_out_name, room, frozenset()
        )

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
        folder = None if self.is_one_window else self.state_folder
        read = partial(Ledger, folder, start.ledger_entries, self.options.matcher, self._branches)
        try:
            return read()
        except LedgerIncomplete:
            if self._backlog and start.ledger_entries == self._backlog.ledger_entries:
                raise self._lost("hashes of the documents seen so far") from None
            say(f"The hashes of the documents seen so far are not in {self.state_folder}. Reading those again.")
            replay = self.beginning
            while replay.ledger_entries < start.ledger_entries:
                replay = self.open(replay).following
            return read()

    def _lost(self, what: str) -> UserError:
        return UserError(
            f"The {what} are not in {self.state_folder}, and cannot be found again with another mix. Put that folder "
            "back, or resume a checkpoint from before the change with the mix that it had, which writes them anew."
        )

    def _require_records(self, stats: DataStats) -> None:
        if stats.records_kept == 0:
            paths = ", ".join(str(entry.source) for entry in self.listing[:3])
            first = next((f" The first is {places[0]}" for places in stats.examples.values()), "")
            why = f"all were dropped ({describe(stats.dropped)}).{first}" if stats.dropped else "it is empty."
            raise UserError(f"No record of {paths} is left to use: {why}")
