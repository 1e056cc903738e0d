"""The sources of `train`, `val`, `test` and `decontaminate`, listed once and alike on every rank."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Trainer

from lightning_llm.console import say
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.encoding import Encoder, TakesTags
from lightning_llm.data.hashing import digest
from lightning_llm.data.reshaping import Transform
from lightning_llm.data.sources.files import DataFile, LocalFile, MemoryFile
from lightning_llm.data.sources.listing import DATA_FILES, Finder, Listed, Pins, list_sources, pin
from lightning_llm.data.sources.source import Source, Sources, as_sources, identity_of, is_remote, scheme_of
from lightning_llm.errors import UserError
from lightning_llm.runtime.distributed import on_every_rank

BENCHMARKS = "decontaminate"


class Splits:
    """Only the first rank asks a remote source what it holds. Its answer is pinned for the rest of the run."""

    def __init__(
        self, cache: Cache, finder: Callable[[], Finder], defaults: Mapping[str, Any], **inputs: Sources | None
    ) -> None:
        """`defaults` are options for each source that does not set them itself."""
        self._cache, self._finder = cache, finder
        self._sources = {
            split: [_with_defaults(source, {} if split == BENCHMARKS else defaults) for source in as_sources(given)]
            for split, given in inputs.items()
            if given is not None
        }
        self.keeps_apart = True
        """Whether `train` goes without the files of `val` and `test`. A run that began otherwise goes on so."""
        self.start_over({})

    def __contains__(self, split: str) -> bool:
        return split in self._sources

    @property
    def are_local(self) -> bool:
        return not any(is_remote(source) for sources in self._sources.values() for source in sources)

    def is_outdated(self) -> bool:
        """Whether a transform has been edited since its source was listed, as happens in a notebook."""
        transforms = {entry.source.transform for listing in self._listings.values() for entry in listing}
        return any(isinstance(each, Transform) and each.is_outdated() for each in transforms)

    def start_over(self, pins: Pins) -> None:
        self.pins = pins
        self._listings: dict[str, list[Listed]] = {}

    def listing(self, split: str, trainer: Trainer | None) -> list[Listed]:
        if split not in self:
            raise UserError(f"{split} is not set. Give it a file, a folder, a glob or a URL.")
        if split not in self._listings:
            listing = self._list(split, trainer if trainer and trainer.state.status == "running" else None)
            self._listings[split] = self._without_held_back(listing, trainer) if split == "train" else listing
        return self._listings[split]

    def list_again(self, source: Source, pins: Pins) -> Listed:
        """A source that `train` once had."""
        return list_sources([source], self._cache, pins, self._finder())[0]

    def without_train(self, pins: Pins) -> Pins:
        """The pins of the other splits, with which `train` is listed as it is now."""
        others = {identity_of(each) for split, own in self._sources.items() if split != "train" for each in own}
        return {identity: files for identity, files in pins.items() if identity in others}

    def _without_held_back(self, listing: list[Listed], trainer: Trainer | None) -> list[Listed]:
        """A folder often holds all the splits. A source that has no other file was named on purpose, and stays."""
        held_back: set[str] = set()
        schemes = {scheme_of(entry.source) for entry in listing if len(entry.files) > 1 and self.keeps_apart}
        for split in ("val", "test"):
            if schemes & set(map(scheme_of, self._sources.get(split, ()))):
                # A mistake in these sources is named when they are read.
                with suppress(UserError):
                    held_back.update(_place_of(file) for entry in self.listing(split, trainer) for file in entry.files)
        kept = []
        for entry in listing:
            files = [file for file in entry.files if _place_of(file) not in held_back] or entry.files
            if count := len(entry.files) - len(files):
                say(f"train leaves out {count:,} file(s) of {entry.label} that val or test also names.")
            kept.append(entry._replace(files=files))
        return kept

    def _list(self, split: str, trainer: Trainer | None) -> list[Listed]:
        sources, rest = (
            self._sources[split],
            (self._cache, self.pins, finder := DATA_FILES if split == BENCHMARKS else self._finder()),
        )
        if trainer is None:
            self.pins = self.pins | pin(sources, *rest)
            return list_sources(sources, self._cache, self.pins, finder)
        new = on_every_rank(trainer, partial(pin, sources if trainer.is_global_zero else [], *rest))
        self.pins = self.pins | trainer.strategy.broadcast(new)
        listing = on_every_rank(trainer, partial(list_sources, sources, self._cache, self.pins, finder))
        sizes = digest([[f.path if isinstance(f, MemoryFile) else f.size for f in entry.files] for entry in listing])
        on_every_rank(trainer, partial(_require_same_files, split, sizes, trainer.strategy.broadcast(sizes)))
        return listing


def without_tag_files(entry: Listed, encoder: Encoder) -> Listed:
    """A folder's listing also holds the CSV files that give its records their tags."""
    if not isinstance(encoder, TakesTags):
        return entry
    paths = {file.name: Path(file.listed_at) for file in entry.files if isinstance(file, LocalFile)}
    tags = {os.path.normpath(own) for path in paths.values() if (own := encoder.tags_of(path)) and own != path}
    data = [file for file in entry.files if file.name not in paths or os.path.normpath(paths[file.name]) not in tags]
    return entry._replace(files=data)


def _with_defaults(source: Source, defaults: Mapping[str, Any]) -> Source:
    return replace(source, **{name: value for name, value in defaults.items() if getattr(source, name) is None})


def _place_of(file: DataFile) -> str:
    return file.path if isinstance(file, LocalFile) else file.name


def _require_same_files(split: str, own: str, first: str) -> None:
    if own != first:
        raise UserError(
            f"The files of {split} are not the same on every machine. Give each a full copy, or share one. "
            "Data in memory must be the same in every process, so give any shuffle or split a seed."
        )
