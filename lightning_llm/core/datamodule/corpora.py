"""From a DataModule's sources to its corpora, with all that needs no cursor: reports, validation and testing."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.types import EVAL_DATALOADERS

from lightning_llm.core.datamodule.evaluation import Labelled, SourceWindows, evaluation_slots, held_out_windows
from lightning_llm.core.datamodule.loader import BatchLoader
from lightning_llm.core.datamodule.splits import Splits
from lightning_llm.core.datamodule.survey import Preview, Report
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.data.corpus import Corpus, CorpusOptions
from lightning_llm.data.dataset import Batch, Collate, scratch_folder
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.sources.listing import Listed, Pins
from lightning_llm.data.sources.source import Source
from lightning_llm.data.stats import announce, total
from lightning_llm.data.stream import Stream, Unit
from lightning_llm.errors import UserError, require_not_negative
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.checkpoint_state import is_plain
from lightning_llm.runtime.distributed import on_every_rank

# Path comes last, because jsonargparse saves whatever reaches it as a string.
Inputs = str | list[str | Source | Path] | Source | Path


class CorpusDataModule(LightningDataModule):
    """The options that all data has, and the hooks by which a task encodes, packs and collates it.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        val: The same, for validation.
        test: The same, for testing.
        val_size: Instead of `val`: hold this many records out of `train`. No copy of one stays in training.
        seed: Decides the order of the data, the held-out records and dropout.
        shuffle: Off, records come in file order.
        dedup: Train on only one copy of equal records.
        num_workers: Processes that collate for each rank. They never change a batch.
        window_size: How much of the files, as stored, is shuffled together. Memory follows it.
        cache_dir: Where prepared data is kept. Default: `$LIGHTNING_LLM_CACHE`, else `~/.cache/lightning_llm`.
        cache_limit: The most disk space for the cache, such as `50GB`. Default: half of what it could take.
        max_bad_fraction: The share of malformed records to skip and report before the run stops.
    """

    _unit = "tokens"
    """What a record's length counts."""
    _roles: tuple[str, ...] = ("",)
    """What a preview calls each of a record's sequences."""

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        val: Inputs | None = None,
        test: Inputs | None = None,
        val_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        dedup: bool = False,
        num_workers: int = 0,
        window_size: int | str = "512MB",
        cache_dir: str | Path | None = None,
        cache_limit: int | str | None = None,
        max_bad_fraction: float = 0.01,
    ) -> None:
        super().__init__()
        require_not_negative(num_workers=num_workers)
        if val is not None and val_size:
            raise UserError("Both val and val_size are set. Keep one: set the other to null.")
        self._options = CorpusOptions.of(locals())
        self._splits = Splits(self._options.cache(), train=train, val=val, test=test)
        self._workers = num_workers
        self._training: Stream | None = None
        self._evaluations: dict[str, SourceWindows] = {}

    def report(self) -> dict[str, Any]:
        """Read all the data, and count what is kept and what is dropped, by reason and by source.

        A notebook, and `print`, show the dict as tables.
        """
        return Report(self._corpora(), self._unit)

    def preview(self, count: int = 3) -> list[Sample]:
        """The first sequences of training, each a list of `(text, trained)`. A notebook, and `print`, show a table."""
        stream = Stream(self._stream().corpus, self._packer(), prefetch=False)
        jobs = (job for _, jobs in stream.steps(Cursor(), 1, 0, 1) for job in jobs)
        batches = (self._collate(job.read(), job.seed) for job in jobs)
        samples = (sample for batch in batches for sample in self._samples_of(batch))
        return Preview(islice(samples, max(count, 0)), self._roles)

    def teardown(self, stage: str) -> None:
        if self._training is not None:
            self._training.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def val_dataloader(self) -> EVAL_DATALOADERS:
        if "val" in self._splits or self._options.val_size is not None:
            return self._evaluation_loader("val")
        if self.trainer is not None and self.trainer.state.fn != "fit":
            raise UserError("There is nothing to validate on. Set val or val_size.")
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    def test_dataloader(self) -> BatchLoader:
        return self._evaluation_loader("test")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None, "_training": None, "_evaluations": {}}

    def _encoder(self) -> Encoder:
        raise NotImplementedError

    def _encoder_for_evaluation(self) -> Encoder:
        return self._shared_encoder

    def _meet(self, module: object) -> None:
        """Take from the module whatever the data's own settings leave open."""

    def _meet_current(self) -> None:
        self._meet(self.trainer and self.trainer.lightning_module)

    def _forget(self, *cached: str) -> None:
        """For `_meet`: a report or a preview may have made the encoder, and more, before there was a module."""
        for name in ("_shared_encoder", *cached):
            vars(self).pop(name, None)

    def _packer(self) -> Packer:
        raise NotImplementedError

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        raise NotImplementedError

    def _collate_for_evaluation(self, units: list[Unit], seed: int) -> Batch:
        return self._collate(units, seed)

    def _samples_of(self, batch: Batch) -> list[Sample]:
        raise NotImplementedError

    def _task_settings(self) -> dict[str, Any]:
        """A subclass's public attributes of plain types, since they may decide what its records become."""
        shared = vars(LightningDataModule()).keys()
        own = {name: value for name, value in vars(self).items() if name not in shared and not name.startswith("_")}
        return {name: value for name, value in own.items() if is_plain(value)}

    def _plan_settings(self) -> dict[str, Any]:
        """All that decides the order and content of the steps."""
        options = self._options
        return {
            "train": self._stream().corpus.listing_digest,
            **self._stream().corpus.mix,
            **{name: getattr(options, name) for name in ("val_size", "seed", "shuffle", "dedup", "window_size")},
            **self._task_settings(),
        }

    @cached_property
    def _shared_encoder(self) -> Encoder:
        return self._encoder()

    def _corpus(self, split: str, listing: Sequence[Listed]) -> Corpus:
        if split == "train":
            return Corpus(listing, self._shared_encoder, self._options, scratch_folder(self))
        return Corpus(listing, self._encoder_for_evaluation(), self._options.for_evaluation(), scratch_folder(self))

    def _corpora(self) -> Iterator[tuple[str, Corpus]]:
        """Each split that is set. The sources of an evaluation stay apart, as they do when it runs."""
        yield "train", self._stream().corpus
        for split in (split for split in ("val", "test") if split in self._splits):
            listing = self._splits.listing(split, self.trainer)
            yield split, self._corpus(split, [e._replace(source=replace(e.source, name=e.label)) for e in listing])

    def _stream(self) -> Stream:
        if self._training is None:
            corpus = self._corpus("train", self._splits.listing("train", self.trainer))
            self._training = Stream(corpus, self._packer(), together=self._together)
            if self.trainer is not None and "://" not in str(self.trainer.default_root_dir):
                # Of a copy, as a task's `setup` may not have ended, and the encoder would keep the key that it has now.
                name = digest(self._plan_settings(), copy(self._shared_encoder).key, corpus.version_digest())[:16]
                corpus.state_folder = Path(self.trainer.default_root_dir).resolve() / "data_state" / name
        return self._training

    def _together(self, work: Callable[[], Any]) -> Any:
        return on_every_rank(self.trainer, work)

    def _start_over(self, pins: Pins) -> None:
        self.teardown("fit")
        self._splits.start_over(pins)
        self._training, self._evaluations = None, {}

    def _check_data(self) -> None:
        """Bad validation data should stop a run before its first step, not at its first validation."""
        self._stream()
        if "val" in self._splits and "val" not in self._evaluations:
            ((_, _, tallies),) = deque(self._windows_of("val"), maxlen=1)
            announce("val", total(tallies), self._unit)
            self._stream().corpus.room_for_others = self._evaluations["val"].room_needed()

    def _place_in_job(self) -> tuple[int, int]:
        if self.trainer is not None:
            return self.trainer.global_rank, self.trainer.world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def _windows_of(self, split: str) -> Iterable[Labelled]:
        if split == "val" and split not in self._splits:
            return held_out_windows(self._stream().corpus, self._together)
        if split not in self._evaluations:
            corpora = {e.label: self._corpus(split, [e]) for e in self._splits.listing(split, self.trainer)}
            self._evaluations[split] = SourceWindows(corpora, self._options.window_size, self._together)
        return self._evaluations[split]

    def _evaluation_loader(self, split: str) -> BatchLoader:
        def slots() -> Iterator[BatchInfo]:
            return evaluation_slots(self._windows_of(split), self._packer(), self._options.seed, *self._place_in_job())

        return self._loader(slots, self._collate_for_evaluation)

    def _loader(self, slots: Callable[[], Iterator[BatchInfo]], collate: Collate) -> BatchLoader:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return BatchLoader(slots, collate, self._workers, pin_memory=on_gpu)
