"""The sources of `train`, `val` and `test`, listed once and alike on every rank."""

from functools import partial

from lightning import Trainer

from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.listing import Listed, Pins, list_sources, pin
from lightning_llm.data.sources.source import Sources, as_sources, is_remote
from lightning_llm.errors import UserError
from lightning_llm.runtime.distributed import on_every_rank


class Splits:
    """Only the first rank asks a remote source what it holds. Its answer is pinned for the rest of the run."""

    def __init__(self, cache: Cache, **inputs: Sources | None) -> None:
        self._cache = cache
        self._sources = {split: as_sources(given) for split, given in inputs.items() if given is not None}
        self.start_over({})

    def __contains__(self, split: str) -> bool:
        return split in self._sources

    @property
    def are_local(self) -> bool:
        return not any(is_remote(source) for sources in self._sources.values() for source in sources)

    def start_over(self, pins: Pins) -> None:
        self.pins = pins
        self._listings: dict[str, list[Listed]] = {}

    def listing(self, split: str, trainer: Trainer | None) -> list[Listed]:
        if split not in self:
            raise UserError(f"{split} is not set. Give it a file, a folder, a glob or a URL.")
        if split not in self._listings:
            self._listings[split] = self._list(
                split, trainer if trainer and trainer.state.status == "running" else None
            )
        return self._listings[split]

    def _list(self, split: str, trainer: Trainer | None) -> list[Listed]:
        sources = self._sources[split]
        if trainer is None:
            self.pins = self.pins | pin(sources, self._cache, self.pins)
            return list_sources(sources, self._cache, self.pins)
        new = on_every_rank(trainer, partial(pin, sources if trainer.is_global_zero else [], self._cache, self.pins))
        self.pins = self.pins | trainer.strategy.broadcast(new)
        listing = on_every_rank(trainer, partial(list_sources, sources, self._cache, self.pins))
        sizes = digest([[file.size for file in entry.files] for entry in listing])
        on_every_rank(trainer, partial(_require_same_files, split, sizes, trainer.strategy.broadcast(sizes)))
        return listing


def _require_same_files(split: str, own: str, first: str) -> None:
    if own != first:
        raise UserError(f"The files of {split} are not the same on every machine. Give each a full copy, or share one.")
