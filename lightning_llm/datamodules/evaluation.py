"""Validation and test data: every record once, in file order, one source at a time."""

from collections.abc import Iterator

from lightning_llm.engine.corpus import Corpus
from lightning_llm.engine.packing import Packer
from lightning_llm.engine.stream import evaluation_jobs
from lightning_llm.engine.tally import Tally, announce, total
from lightning_llm.engine.window import Selection, Window
from lightning_llm.runtime.slot import Slot


class Evaluation:
    """The whole of `corpus`, or with `held_out` the records that it keeps out of training."""

    def __init__(self, split: str, corpus: Corpus, *, held_out: bool) -> None:
        self._split = split
        self._corpus = corpus
        self._held_out = held_out

    def check(self) -> None:
        """Bad validation data should stop a run before its first step, not at its first validation."""
        *_, (_, _, tallies) = self._windows()
        announce(self._split, total(tallies))

    def slots(self, packer: Packer, rank: int, world_size: int) -> Iterator[Slot]:
        for label, window, tallies in self._windows():
            for job in evaluation_jobs(window, packer, self._corpus.options.seed, rank, world_size):
                yield Slot(job, source=label, tallies=tallies)

    def _windows(self) -> Iterator[tuple[str, Window, dict[str, Tally]]]:
        """Each with its source's label, and the tallies so far."""
        tallies: dict[str, Tally] = {}
        if self._held_out and (held_out := self._corpus.held_out) is not None:
            for label, rows in held_out.rows.items():
                window = Window([Selection(held_out.shard, rows)])
                tallies = tallies | {label: Tally(len(window), int(window.lengths.sum()))}
                yield label, window, tallies
        else:
            for label, corpus in self._corpus.by_source().items():
                for opened in corpus.epoch():
                    tallies = tallies | opened.tallies
                    yield label, opened.window, tallies
