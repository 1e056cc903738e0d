"""A corpus: sources as a series of windows of the records that are kept."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from lightning_llm.console import say
from lightning_llm.engine.cache import Cache
from lightning_llm.engine.cursor import WindowStart
from lightning_llm.engine.dedup import Ledger, LedgerIncomplete, ShardChanged, Visit
from lightning_llm.engine.encoding import Encoder
from lightning_llm.engine.hashing import Ints, digest
from lightning_llm.engine.holdout import HeldOut
from lightning_llm.engine.prepare import Preparer
from lightning_llm.engine.prepared import PreparedShard
from lightning_llm.engine.shards import SHARDS_IN_A_WINDOW, Shard, cut_into_shards, cut_into_windows, epoch_order
from lightning_llm.engine.sources import DataFile, Source, Sources, as_sources, labels, list_files
from lightning_llm.engine.tally import Tally, add_up, total
from lightning_llm.engine.window import Selection, Window
from lightning_llm.errors import UserError, require_positive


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

    def __post_init__(self) -> None:
        require_positive(val_size=self.val_size)
        if not 0 <= self.max_bad_fraction <= 1:
            raise UserError(f"max_bad_fraction is {self.max_bad_fraction}, but it must be a share from 0 to 1.")

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.shuffle else None

    def for_evaluation(self) -> "CorpusOptions":
        return replace(self, shuffle=False, dedup=False, val_size=None)


class OpenWindow(NamedTuple):
    window: Window
    following: WindowStart
    """Of the next epoch, if this window is the last of its own."""
    tallies: dict[str, Tally]
    """Of the epoch up to and with this window."""
    share: tuple[float, float]
    """How much of the epoch is done when the window begins and when it ends."""


class Corpus:
    """Lists its sources at once, and reads nothing until a window is opened.

    What later windows must know of earlier ones, the ledger and the held-out records, goes into `state_folder`.
    A corpus of one window writes nothing there.
    """

    def __init__(self, sources: Sources, encoder: Encoder, options: CorpusOptions, state_folder: Path) -> None:
        self.options = options
        self.state_folder = state_folder
        self.preparer = Preparer(encoder, Cache(options.cache_dir))
        if not (sources := as_sources(sources)):
            raise UserError("The list of sources is empty. Give a file, a folder or a glob.")
        with self.preparer.cache.writing():
            files = [list_files(source, self.preparer.cache.folder / "demo") for source in sources]
        self._use(list(zip(sources, labels(sources), files, strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "held_out"}

    @cached_property
    def listing_digest(self) -> str:
        """Of what the order of the data depends on. It stays the same when the files move to another folder."""
        return digest([(s.reading, [(PurePath(f.name).name, f.size) for f in files]) for s, _, files in self._listing])

    def version_digest(self) -> str:
        """Changes whenever a file is written to."""
        return digest([(file.size, file.modified, file.changed) for _, _, files in self._listing for file in files])

    def by_source(self) -> dict[str, "Corpus"]:
        """Each source as a corpus of its own, by label."""
        parts = {label: copy(self) for _, label, _ in self._listing}
        for entry, part in zip(self._listing, parts.values(), strict=True):
            part._use([entry])
        return parts

    def is_small(self) -> bool:
        """Whether preparing a window takes less time than starting a process to do it."""
        return self.options.window_size < 8_000_000 or len(self._windows(0)) == 1

    @cached_property
    def held_out(self) -> HeldOut | None:
        if self.options.val_size is None:
            return None
        path = self.state_folder / "held_out.arrow"
        if (held_out := HeldOut.load(path)) is None:
            held_out = HeldOut.choose(self._checked_windows(), self.options.val_size, self.options.seed)
            if len(self._windows(0)) > 1:
                held_out.save(path)
        return held_out

    def open(self, start: WindowStart) -> OpenWindow:
        windows = self._windows(start.epoch)
        shards = windows[start.window]
        ledger = self._ledger(start)
        chosen = self._select(shards, ledger)
        tallies = add_up(start.tallies, ((s.label, tally) for s, (_, tally) in zip(shards, chosen, strict=True)))
        total(tallies).require_few_malformed(self.options.max_bad_fraction)
        entries = 0
        if ledger is not None and len(windows) > 1:
            ledger.save()
            entries = ledger.count
        if start.window + 1 < len(windows):
            following = WindowStart(start.epoch, start.window + 1, entries, tallies)
        else:
            self._require_records(total(tallies))
            following = WindowStart(start.epoch + 1, 0, entries)
        done = np.cumsum([0, *(sum(shard.size for shard in window) for window in windows)])
        share = float(done[start.window] / done[-1]), float(done[start.window + 1] / done[-1])
        return OpenWindow(Window([selection for selection, _ in chosen]), following, tallies, share)

    def epoch(self) -> Iterator[OpenWindow]:
        """The windows of the first epoch."""
        start = WindowStart()
        while start.epoch == 0:
            yield (opened := self.open(start))
            start = opened.following

    def _use(self, listing: list[tuple[Source, str, list[DataFile]]]) -> None:
        self._listing = listing
        self._shards = cut_into_shards(listing, -(-self.options.window_size // SHARDS_IN_A_WINDOW))

    def _windows(self, epoch: int) -> list[list[Shard]]:
        return cut_into_windows(epoch_order(self._shards, self.options.shuffle_seed, epoch), self.options.window_size)

    def _checked_windows(self) -> Iterator[list[tuple[str, PreparedShard]]]:
        """Bad input must be named for what it is, before it can look like too few records to hold out."""
        tally = Tally()
        for shards in self._windows(0):
            prepared = self.preparer.open(shards)
            tally = sum((shard.rejected() + Tally(len(shard)) for shard in prepared), tally)
            tally.require_few_malformed(self.options.max_bad_fraction)
            yield [(shard.source.name or "held_out", ready) for shard, ready in zip(shards, prepared, strict=True)]
        self._require_records(tally)

    def _select(self, shards: Sequence[Shard], ledger: Ledger | None) -> list[tuple[Selection, Tally]]:
        """What each shard has left once duplicates and held-out records are gone."""
        prepared = self.preparer.open(shards)
        chosen = []
        for shard, distinct in zip(prepared, self._distinct_rows(shards, prepared, ledger), strict=True):
            rows = distinct if self.held_out is None else self.held_out.without(shard, distinct)
            dropped = {"duplicate": len(shard) - len(distinct), "held out": len(distinct) - len(rows)}
            tally = shard.rejected() + Tally(len(rows), int(shard.lengths[rows].sum()), dropped)
            chosen.append((Selection(shard, rows), tally))
        return chosen

    def _distinct_rows(self, shards: Sequence[Shard], ready: list[PreparedShard], ledger: Ledger | None) -> list[Ints]:
        if ledger is None:
            return [np.arange(len(shard)) for shard in ready]
        try:
            return ledger.keep([Visit(s.number, r.digest(), r.hashes) for s, r in zip(shards, ready, strict=True)])
        except ShardChanged as changed:
            first, *others = self._shards[changed.args[0]].files
            which = f"{first.name}, or one of the {len(others)} files after it," if others else first.name
            raise UserError(f"{which} changed after this run read it. Put it back, or start a new run.") from None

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

    def _require_records(self, tally: Tally) -> None:
        if tally.records_kept == 0:
            paths = ", ".join(source.path for source, _, _ in self._listing[:3])
            first = next((f" The first is {places[0]}" for places in tally.examples.values()), "")
            why = f"all were dropped ({tally.describe_drops()}).{first}" if tally.dropped else "it is empty."
            raise UserError(f"No record of {paths} is left to use: {why}")
