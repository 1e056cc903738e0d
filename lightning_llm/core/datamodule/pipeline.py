"""From a DataModule's sources to the micro-batches of training and evaluation, and the state of an exact resume."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_llm.console import say
from lightning_llm.core.datamodule.evaluation import Labelled, SourceWindows, evaluation_infos, held_out_windows
from lightning_llm.core.datamodule.position import Position, place_in_job
from lightning_llm.core.datamodule.splits import Splits, without_tag_files
from lightning_llm.data.corpus import Corpus, CorpusOptions
from lightning_llm.data.dataset import scratch_folder
from lightning_llm.data.encoding import JoinsRecords
from lightning_llm.data.hashing import digest
from lightning_llm.data.migrations import ordering_of, packer_of
from lightning_llm.data.planning.apart import Apart
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.planning.ordering import Ordering, OrderSettings
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.planning.shards import Listing
from lightning_llm.data.skipping import Skip
from lightning_llm.data.sources.listing import Listed, Pins
from lightning_llm.data.stats import announce, total
from lightning_llm.data.stream import Stream
from lightning_llm.errors import require_readable_version
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.checkpoint_state import require_same_settings
from lightning_llm.runtime.distributed import on_every_rank

if TYPE_CHECKING:
    from lightning_llm.core.datamodule.task import TaskDataModule

STEPS_AN_EPOCH = "limit_train_batches, in steps,"


@dataclass(frozen=True)
class Order:
    """What a run keeps from its start, so that its order outlasts an upgrade and another `cache_limit`."""

    version: int = Ordering.version
    cache_limit: int | None = None

    def ordering(self, listing: Listing, settings: OrderSettings) -> Ordering:
        return ordering_of(self.version)(listing, settings._replace(cache_limit=self.cache_limit))


class Pipeline:
    """Lists and opens each split at its first use, with the encoder and the packer that `data` makes."""

    def __init__(
        self, data: "TaskDataModule", splits: Splits, options: CorpusOptions, step_size: int | None, skip: Skip
    ) -> None:
        self.splits, self.options = splits, options
        self.position = Position(step_size)
        self.version = data.state_version
        """The task's `state_version`, or that with which a resumed run began."""
        self._order = Order(cache_limit=options.cache_limit)
        self.evaluations: dict[str, SourceWindows] = {}
        self._data, self._chosen_step_size, self._skip = data, step_size, skip
        self._stream: Stream | None = None
        self._restored_folder = ""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "evaluations": {}}

    def stream(self) -> Stream:
        """The steps of training. Under a Trainer, what they must remember lies in the run's folder."""
        if self._stream is None:
            trainer = self._data.trainer
            corpus = self._corpus("train", listing := self.splits.listing("train", trainer))
            skipper = self._skip.among([file.name for entry in listing for file in entry.files])
            self._stream = Stream(corpus, self._packer(), on_every_rank=self.on_every_rank)
            self._stream.repeats, self._stream.skipper = self._data.steps_per_batch(), skipper
            if trainer is not None and "://" not in str(trainer.default_root_dir):
                # Of a copy, as a task's `setup` may not have ended, and the encoder would keep the key that it has now.
                content = self._settings(), copy(corpus.preparer.encoder).key, corpus.version_digest()
                name = self._restored_folder or digest(*content)[:16]
                corpus.state_folder = Path(trainer.default_root_dir).resolve() / "data_state" / name
        return self._stream

    def evaluation(self, split: str) -> Iterator[BatchInfo]:
        windows, packer = self._windows_of(split), self._packer()
        return evaluation_infos(windows, packer, self.options.seed, *place_in_job(self._data.trainer))

    def prediction(self, alone: bool) -> Iterator[BatchInfo]:
        """Of the first of `predict`, `test`, `val` and `train` that is set. With `alone`, each record is a batch."""
        split = next((each for each in ("predict", "test", "val", "train") if each in self.splits), "predict")
        corpora = {e.label: self._corpus("predict", [e]) for e in self.splits.listing(split, self._data.trainer)}
        windows, packer = SourceWindows(corpora, 0, self.on_every_rank), Apart(self._data.make_packer(), alone)
        yield from evaluation_infos(windows, packer, self.options.seed, *place_in_job(self._data.trainer))
        announce(split, total(windows.stats), self._data.unit)

    def corpora(self) -> Iterator[tuple[str, Corpus]]:
        """Each split that is set. The sources of an evaluation stay apart, as they do when it runs."""
        yield "train", self.stream().corpus
        for split in (split for split in ("val", "test") if split in self.splits):
            listing = self.splits.listing(split, self._data.trainer)
            yield split, self._corpus(split, [e._replace(source=replace(e.source, name=e.label)) for e in listing])

    def on_every_rank(self, work: Any) -> Any:
        return on_every_rank(self._data.trainer, work)

    def begin_fit(self) -> None:
        """A checkpoint, if there is one, is loaded after this."""
        trainer = self._data.trainer
        if trainer is not None and trainer.overfit_batches:  # type: ignore[attr-defined]
            self.options = replace(self.options, shuffle=False)
        if trainer is not None and trainer.global_step == 0:
            self.position, self._restored_folder = Position(self._chosen_step_size), ""
            self.position.set_accumulation(trainer)
            self._follow(self._data.state_version, keeps_apart=True)
            self._order = Order(cache_limit=self.options.cache_limit)
            self.start_over({})
        # Remote sources wait for the checkpoint, which may have pinned them. Local mistakes show before a model loads.
        if self.splits.are_local:
            self.check()

    def check(self) -> None:
        """Bad validation data should stop a run before its first step, not at its first validation."""
        corpus = self.stream().corpus
        if "val" in self.splits and "val" not in self.evaluations:
            ((_, _, stats),) = deque(self._windows_of("val"), maxlen=1)
            announce("val", total(stats), self._data.unit)
            corpus.room_for_others = self.evaluations["val"].room_needed()

    def state(self) -> dict[str, Any]:
        if self._stream is None:
            return {}
        return {
            "version": self.version,
            "keeps_apart": self.splits.keeps_apart,
            "order": asdict(self._order),
            "cursor": self.position.cursor(self._data.trainer).to_plain(),
            "settings": self._settings() | {"batches_per_step": self.position.step_size(self._data.trainer)},
            "pins": self.splits.pins,
            "state_folder": self._stream.corpus.state_folder.name,
        }

    def restore(self, state: dict[str, Any]) -> None:
        require_readable_version("This checkpoint", state["version"], self._data.state_version)
        order = Order(**state.get("order", {"version": 1}))
        require_readable_version("This checkpoint", order.version, Ordering.version)
        if state["version"] < self._data.state_version or order.version < Ordering.version:
            say("This run began with an earlier version of lightning_llm, and chooses its records as that did.")
        self._follow(state["version"], state.get("keeps_apart", False))
        if state["pins"] or order != self._order:
            self._order = order
            self.start_over(state["pins"] or self.splits.pins)
        if (trainer := self._data.trainer) is not None and trainer.state.fn != "fit":
            return
        step_size = self._chosen_step_size or state["settings"]["batches_per_step"]
        position = Position(step_size, Cursor.from_plain(state["cursor"]))
        position.set_accumulation(trainer)
        now = self._settings() | {"batches_per_step": step_size}
        require_same_settings(state["settings"], now, opaque=("train", "tokenizer"))
        self.position, self._restored_folder = position, Path(state["state_folder"]).name
        corpus = self.stream().corpus
        corpus.state_folder = corpus.state_folder.with_name(self._restored_folder)

    def start_over(self, pins: Pins) -> None:
        self.close()
        self.splits.start_over(pins)
        self._stream, self.evaluations = None, {}

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _settings(self) -> dict[str, Any]:
        """All that decides the order and content of the steps. Stored runs are compared by these keys."""
        corpus, trainer = self.stream().corpus, self._data.trainer
        return {
            "train": corpus.listing_digest,
            **corpus.mix,
            **{name: getattr(self.options, name) for name in ("val_size", "seed", "shuffle", "dedup", "window_size")},
            "shuffle_buffer": self.options.shuffle_buffer,
            **self._data.resume_settings(),
            STEPS_AN_EPOCH: trainer and loop.steps_an_epoch(trainer),
        }

    def _follow(self, version: int, keeps_apart: bool) -> None:
        if (version, keeps_apart) != (self.version, self.splits.keeps_apart):
            self.version, self.splits.keeps_apart = version, keeps_apart
            self._data.forget()

    def _packer(self) -> Packer:
        return packer_of(self._order.version, self._data.make_packer())

    def _windows_of(self, split: str) -> Iterable[Labelled]:
        if split == "val" and split not in self.splits:
            return held_out_windows(self.stream().corpus, self.on_every_rank)
        if split not in self.evaluations:
            corpora = {e.label: self._corpus(split, [e]) for e in self.splits.listing(split, self._data.trainer)}
            self.evaluations[split] = SourceWindows(corpora, self.options.window_size, self.on_every_rank)
        return self.evaluations[split]

    def _corpus(self, split: str, listing: Sequence[Listed]) -> Corpus:
        encoder = self._data.encoder_for_cache(split == "train")
        encoder = encoder.apart() if split == "predict" and isinstance(encoder, JoinsRecords) else encoder
        options = self.options if split == "train" else self.options.for_evaluation()
        listing = [without_tag_files(entry, encoder) for entry in listing]
        return Corpus(listing, encoder, options, scratch_folder(self), self._order.ordering)
