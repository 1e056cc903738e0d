"""From a DataModule's sources to the micro-batches of training and evaluation, and the state of an exact resume."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_llm.console import say
from lightning_llm.core.datamodule.changes import (
    StoredStage,
    bring_state,
    describe_change,
    has_other_mix,
    with_schedule,
)
from lightning_llm.core.datamodule.evaluation import Labelled, SourceWindows, evaluation_infos, held_out_windows
from lightning_llm.core.datamodule.order import Order
from lightning_llm.core.datamodule.position import Position, place_in_job
from lightning_llm.core.datamodule.splits import BENCHMARKS, Splits, without_tag_files
from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.dataset import scratch_folder
from lightning_llm.data.encoding import JoinsRecords
from lightning_llm.data.hashing import digest
from lightning_llm.data.levelling import with_mean_weights
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.apart import Apart
from lightning_llm.data.planning.backlog import Backlog
from lightning_llm.data.planning.cursor import Cursor, first_cursor
from lightning_llm.data.planning.ordering import Ordering
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.planning.stages import Stage, packed, unpacked
from lightning_llm.data.skipping import Skip
from lightning_llm.data.sources.listing import Listed, Pins
from lightning_llm.data.stats import announce, total
from lightning_llm.data.stream import Stream
from lightning_llm.errors import require_readable_version
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.distributed import on_every_rank, on_first_rank
from lightning_llm.text.screening import screen_for

if TYPE_CHECKING:
    from lightning_llm.core.datamodule.task import TaskDataModule

STEPS_AN_EPOCH = "limit_train_batches, in steps,"


class Pipeline:
    """Lists and opens each split at its first use, with the encoder and the packer that `data` makes."""

    def __init__(
        self,
        data: "TaskDataModule",
        splits: Splits,
        options: CorpusOptions,
        step_size: int | None,
        skip: Skip,
        allows_change: bool,
    ) -> None:
        self.splits, self.options = splits, options
        self.position = Position(step_size)
        self.version = data.state_version
        """The task's `state_version`, or that with which a resumed run began."""
        self._order = Order(cache_limit=options.cache_limit)
        self.evaluations: dict[str, SourceWindows] = {}
        self._data, self._chosen_step_size, self._skip = data, step_size, skip
        self._stream: Stream | None = None
        self._restored_folder, self._allows_change = "", allows_change
        self.max_tokens: int | None = None
        self.levels_weights = False
        """For an estimate, whose first epoch should not last until the end of a schedule."""
        self._screen: Screen | None = None
        self._stages: list[StoredStage] = []
        """All of the run's, once its mix has changed."""
        self._present: StoredStage | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "evaluations": {}, "_screen": None, "_present": None}

    def stream(self) -> Stream:
        """The steps of training. Under a Trainer, what they must remember lies in the run's folder."""
        if self._stream is None:
            listing = self.splits.listing("train", self._data.trainer)
            corpus = self._corpus("train", listing, stages=self._stages)
            skipper = self._skip.among([file.name for entry in listing for file in entry.files])
            self._stream = Stream(corpus, self._packer(), on_every_rank=self.on_every_rank)
            self._stream.repeats, self._stream.skipper = self._data.steps_per_batch(), skipper
            self._place_state(corpus)
        return self._stream

    def stage_of(self, step: int) -> tuple[Corpus, Packer, Stage | None]:
        """What an optimiser step was planned from, and the stage that it lies in, unless that is the run's first."""
        stages = [each for each in self._stages if each.stage.step < step or each is self._stages[0]]
        stage, corpus = stages[-1].stage if stages[1:] else None, self.stream().corpus
        if len(stages) == len(self._stages):
            return corpus, self._packer(), stage
        listing = stages[-1].listing(self.splits.listing("train", self._data.trainer), self.splits.list_again)
        order = replace(self._order, version=stages[-1].order_version)
        earlier = self._corpus("train", listing, order, stages)
        earlier.state_folder = corpus.state_folder
        return earlier, order.packer(self._data.make_packer()), stage

    def run_for(self, max_tokens: int | None) -> None:
        """The length of the run, of which a weight's schedule may give shares."""
        if max_tokens != self.max_tokens:
            self.max_tokens = max_tokens
            self.start_over(self.splits.pins)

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
            self._order, self._stages = Order(cache_limit=self.options.cache_limit), []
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
        trainer = self._data.trainer
        cursor = self.position.cursor(trainer)
        self._stream.corpus.remember()
        mix = cursor.backlog and {
            "step": trainer.global_step if trainer else 0,
            "stages": [each.text for each in (*self._stages[:-1], self._present_stage())],
            "backlog": packed(cursor.backlog().to_plain()),
        }
        return {
            "version": self.version,
            "keeps_apart": self.splits.keeps_apart,
            "order": asdict(self._order),
            "cursor": cursor.to_plain(),
            "settings": self._settings() | {"batches_per_step": self.position.step_size(trainer)},
            "pins": self.splits.pins,
            "state_folder": self._stream.corpus.state_folder.name,
            "mix": mix,
        }

    def restore(self, state: dict[str, Any]) -> None:
        require_readable_version("This checkpoint", state["version"], self._data.state_version)
        order = Order(**state.get("order", {"version": 1}))
        require_readable_version("This checkpoint", order.version, Ordering.version)
        if state["version"] < self._data.state_version or order.version < Ordering.version:
            say("This run began with an earlier version of lightning_llm, and chooses its records as that did.")
        self._follow(state["version"], state.get("keeps_apart", False))
        is_fit = (trainer := self._data.trainer) is None or trainer.state.fn == "fit"
        pins = self.splits.without_train(state["pins"]) if is_fit and self._allows_change else state["pins"]
        if state["pins"] or order != self._order or self._stages:
            self._order, self._stages = order, []
            self.start_over(pins or ({} if state["pins"] else self.splits.pins))
        if is_fit:
            self._resume(state)
        elif (mix := state.get("mix")) and len(mix["stages"]) > 1 and self.options.val_size is not None:
            # The present mix would hold other records out, on which the model may have trained.
            self.stream().corpus.inherited_held_out = Backlog.from_plain(unpacked(mix["backlog"])).held_out
            self._use_state_of(state, is_needed=True)

    def _resume(self, state: dict[str, Any]) -> None:
        trainer, mix, cursor = self._data.trainer, state.get("mix"), Cursor.from_plain(state["cursor"])
        step_size = self._chosen_step_size or state["settings"]["batches_per_step"]
        Position(step_size, cursor).set_accumulation(trainer)
        is_changed = has_other_mix(state, self._settings() | {"batches_per_step": step_size}, self._allows_change)
        if mix:
            self._stages = list(map(StoredStage.from_text, mix["stages"])) if is_changed or mix["stages"][1:] else []
            cursor = replace(cursor, backlog=lambda: Backlog.from_plain(unpacked(mix["backlog"])))
        if mix and is_changed:
            cursor = self._change_mix(cursor, mix["step"], state["pins"])
        self.position = Position(step_size, cursor)
        self._use_state_of(state, is_needed=bool(self._stages))

    def _change_mix(self, cursor: Cursor, step: int, pins: Pins) -> Cursor:
        """Begin a stage with the present sources, and give its first step."""
        assert cursor.backlog is not None
        *earlier, last = self._stages
        self._order = replace(self._order, version=Ordering.version)
        corpus = self._corpus("train", listing := self.splits.listing("train", self._data.trainer))
        stage = last.stage.changed(corpus.listing, cursor.backlog(), corpus.ordering.cut, step, cursor.step_in_epoch)
        self._stages = [*earlier, replace(last, pins=pins), StoredStage.of(stage, self._order, listing)]
        say(describe_change(last.stage, stage))
        return first_cursor(stage)

    def _use_state_of(self, state: dict[str, Any], is_needed: bool) -> None:
        """Go on in the checkpoint's `data_state`. Unless the mix has changed, that can be made again."""
        trainer, self._restored_folder = self._data.trainer, Path(state["state_folder"]).name
        if self._stages:
            self.close()
            self._stream, self._present, self.evaluations = None, None, {}
        self._place_state(corpus := self.stream().corpus)
        if is_needed and trainer is not None and trainer.ckpt_path:
            on_first_rank(trainer, partial(bring_state, corpus.state_folder, Path(trainer.ckpt_path)))

    def _present_stage(self) -> StoredStage:
        if self._present is None:
            corpus, listing = self.stream().corpus, self.splits.listing("train", self._data.trainer)
            stage = self._stages[-1].stage.seen_as(corpus.listing) if self._stages else None
            self._present = StoredStage.of(stage or Stage.first(corpus.listing, corpus.shards), self._order, listing)
        return self._present

    def start_over(self, pins: Pins) -> None:
        self.close()
        self.splits.start_over(pins)
        self._stream, self._screen, self._present, self.evaluations = None, None, None, {}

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
            "dedup_threshold": self.options.matcher and self.options.dedup_threshold,
            BENCHMARKS: (screen := self.screen()) and screen.benchmarks and screen.benchmarks.content,
            **self._data.resume_settings(),
            STEPS_AN_EPOCH: trainer and loop.steps_an_epoch(trainer),
        }

    def _follow(self, version: int, keeps_apart: bool) -> None:
        if (version, keeps_apart) != (self.version, self.splits.keeps_apart):
            self.version, self.splits.keeps_apart = version, keeps_apart
            self._data.forget()

    def _packer(self) -> Packer:
        return self._order.packer(self._data.make_packer())

    def _windows_of(self, split: str) -> Iterable[Labelled]:
        if split == "val" and split not in self.splits:
            return held_out_windows(self.stream().corpus, self.on_every_rank)
        if split not in self.evaluations:
            corpora = {e.label: self._corpus(split, [e]) for e in self.splits.listing(split, self._data.trainer)}
            self.evaluations[split] = SourceWindows(corpora, self.options.window_size, self.on_every_rank)
        return self.evaluations[split]

    def _place_state(self, corpus: Corpus) -> None:
        if (trainer := self._data.trainer) is not None and "://" not in str(trainer.default_root_dir):
            # Of a copy, as a task's `setup` may not have ended, and the encoder would keep the key that it has now.
            content = self._settings(), copy(corpus.preparer.encoder).key, corpus.version_digest()
            name = self._restored_folder or digest(*content)[:16]
            corpus.state_folder = Path(trainer.default_root_dir).resolve() / "data_state" / name

    def screen(self) -> Screen | None:
        """For the records of `train`."""
        if self._screen is None and (self.options.matcher or BENCHMARKS in self.splits):
            listing = self.splits.listing(BENCHMARKS, self._data.trainer) if BENCHMARKS in self.splits else []
            self._screen = screen_for(self.options, listing, self._data.tokenizer)
        return self._screen

    def _corpus(
        self, split: str, listing: Sequence[Listed], order: Order | None = None, stages: Sequence[StoredStage] = ()
    ) -> Corpus:
        encoder = self._data.encoder_for_cache(is_train := split == "train")
        encoder = encoder.apart() if split == "predict" and isinstance(encoder, JoinsRecords) else encoder
        options, screen = (self.options, self.screen()) if is_train else (self.options.for_evaluation(), None)
        listing = with_mean_weights(listing, self.max_tokens) if self.levels_weights and is_train else listing
        listing = [with_schedule(without_tag_files(entry, encoder), self.max_tokens, is_train) for entry in listing]
        ordering, later = (order or self._order).ordering, [each.stage for each in stages[1:]]
        return Corpus(listing, encoder, options, scratch_folder(self), ordering, screen, later)
