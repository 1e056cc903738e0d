"""A DataModule's splits as corpora: the stream that trains, and the windows of validation and testing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lightning import Trainer

from lightning_llm.core.datamodule.evaluation import Labelled, SourceWindows, held_out_windows
from lightning_llm.core.datamodule.splits import Splits, without_tag_files
from lightning_llm.data.corpus import Corpus, CorpusOptions
from lightning_llm.data.dataset import scratch_folder
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.sources.listing import Listed
from lightning_llm.data.stats import StatsBySource, announce, total
from lightning_llm.runtime.distributed import on_every_rank


class Corpora:
    """Each part is listed and opened at its first use. `make_encoder` is told whether its records will train."""

    def __init__(
        self,
        splits: Splits,
        options: CorpusOptions,
        make_encoder: Callable[[bool], Encoder],
        trainer: Callable[[], Trainer | None],
    ) -> None:
        self.splits, self.options = splits, options
        self._make_encoder, self._trainer = make_encoder, trainer
        self._evaluations: dict[str, SourceWindows] = {}

    @cached_property
    def train(self) -> Corpus:
        return self._corpus("train", self.splits.listing("train", self._trainer()))

    def __iter__(self) -> Iterator[tuple[str, Corpus]]:
        """Each split that is set. The sources of an evaluation stay apart, as they do when it runs."""
        yield "train", self.train
        for split in (split for split in ("val", "test") if split in self.splits):
            listing = self.splits.listing(split, self._trainer())
            yield split, self._corpus(split, [e._replace(source=replace(e.source, name=e.label)) for e in listing])

    def on_every_rank(self, work: Callable[[], Any]) -> Any:
        return on_every_rank(self._trainer(), work)

    def windows_of(self, split: str) -> Iterable[Labelled]:
        if split == "val" and split not in self.splits:
            return held_out_windows(self.train, self.on_every_rank)
        if split not in self._evaluations:
            corpora = {e.label: self._corpus(split, [e]) for e in self.splits.listing(split, self._trainer())}
            self._evaluations[split] = SourceWindows(corpora, self.options.window_size, self.on_every_rank)
        return self._evaluations[split]

    def stats_of(self, split: str) -> StatsBySource:
        """Of the last evaluation. Records that are held out of `train` have passed its filters, and have none."""
        return self._evaluations[split].stats if split in self._evaluations else {}

    def check_validation(self, unit: str) -> None:
        """Bad validation data should stop a run before its first step, not at its first validation."""
        if "val" in self.splits and "val" not in self._evaluations:
            ((_, _, stats),) = deque(self.windows_of("val"), maxlen=1)
            announce("val", total(stats), unit)
            self.train.room_for_others = self._evaluations["val"].room_needed()

    def _corpus(self, split: str, listing: Sequence[Listed]) -> Corpus:
        encoder = self._make_encoder(split == "train")
        options = self.options if split == "train" else self.options.for_evaluation()
        return Corpus([without_tag_files(entry, encoder) for entry in listing], encoder, options, scratch_folder(self))
