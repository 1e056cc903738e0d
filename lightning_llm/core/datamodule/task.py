"""The base of every task's data."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from transformers import PreTrainedTokenizerBase

from lightning_llm.core.datamodule.loader import BatchLoader
from lightning_llm.core.datamodule.overrides import Arrays, Context, OverrideEncoder, Rejected, current_context
from lightning_llm.core.datamodule.pipeline import Pipeline
from lightning_llm.core.datamodule.splits import Splits
from lightning_llm.core.datamodule.survey import Preview, Report, samples_of
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.core.datamodule.tracing import Start, records_at
from lightning_llm.core.datamodule.worst import Limits, WorstBatch
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.module.metrics import splits_by_record
from lightning_llm.core.options import Inputs, TokenizerChoice, refuse_unknown
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder, Example
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.data.options import CorpusOptions, Dedup
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.planning.packing import Packer, WholeRecords, default_budget, require_room
from lightning_llm.data.skipping import Skip, SkipOption
from lightning_llm.data.sources.listing import DATA_FILES, Finder
from lightning_llm.data.sources.source import hub_repository
from lightning_llm.data.stream import Stream, Unit
from lightning_llm.errors import UserError, require_not_negative, require_positive
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.checkpoint_state import is_plain
from lightning_llm.text.packed import pack_records
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


class Collating(NamedTuple):
    """The micro-batch that `collate` is making. All that is random about it must follow from `seed`."""

    seed: int = 0
    training: bool = True


class TaskDataModule(LightningDataModule):
    """Records packed into a budget of tokens, each once an epoch, in steps that do not depend on the hardware.

    A new task overrides `encode`, and `collate` if its batches are not packed rows of ids and labels.

    Args:
        train: A file, folder, glob, URL, `Source`, `Dataset` or `DataFrame`, or a list of them or of records.
        val: The same, for validation.
        test: The same, for testing.
        predict: The same, for `trainer.predict`, which scores each record. Default: `test`, else `val`, else `train`.
        val_size: Instead of `val`: hold this many records out of `train`. No copy of one stays in training.
        columns: From the data's names for its fields to ours, such as `{body: text}`. Dots lead into nested ones.
        transform: A function, or its import path, from a record to one, a list of them or None. It follows `columns`.
        skip: Records (`chats.jsonl:41`) and optimiser steps (`120`, `120-130`) that get no weight, or a file of lines
            from `score`. All other batches stay as they are, so it may be added on a resume.
        allow_mix_change: Let a run resume with other weights, quotas, sources or files in `train`.
        tokenizer: A Hub name, a folder, or `bytes`. Default: the model's, or `bytes` for a model from a config.
        max_length: The longest sequence, in tokens.
        batch_tokens: The budget of one micro-batch. Default: 4096, or `max_length` if that is more.
        batches_per_step: Micro-batches in one optimiser step, over all devices. It sets the Trainer's accumulation.
            Default: devices x `accumulate_grad_batches`; a resumed run keeps its own.
        seed: Decides the order of the data, the held-out records and dropout.
        shuffle: Off, records come in file order.
        dedup: Train on only one copy of equal records, or with `near` also of those that are nearly equal.
        dedup_threshold: The share of their runs of five words that two records must have in common for `near`.
        decontaminate: Benchmarks, given as `train` is. A record that shares a run of words with one does not train.
        decontaminate_words: The length of such a run.
        num_workers: Processes that collate for each rank. They never change a batch.
        window_size: How much of the files, as stored, is shuffled together. Memory follows it.
        shuffle_buffer: How much of the files is in use at a time, for windows to draw from. Remote and compressed ones
            wait in the cache. Default: 32 windows, but 16 to 48 files, and no more than `cache_limit` has room for.
        cache_dir: Where prepared data is kept. Default: `$LIGHTNING_LLM_CACHE`, else `~/.cache/lightning_llm`.
        cache_limit: The most disk space for the cache, such as `50GB`. Default: half of what it could take.
        max_bad_fraction: The share of malformed records to skip and report before the run stops.
    """

    batch_kind: ClassVar[str | None] = None
    """What the batches are made for, such as `pairs`. A module that lists other `batch_kinds` refuses them."""
    unit: ClassVar[str] = "tokens"
    """What a record's length counts."""
    roles: ClassVar[tuple[str, ...]] = ("",)
    """What a preview calls each of a record's sequences."""
    state_version: ClassVar[int] = 1
    """A task raises it when the same files give other records. A resumed run keeps its own: `data_pipeline.version`."""

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        val: Inputs | None = None,
        test: Inputs | None = None,
        predict: Inputs | None = None,
        val_size: int | None = None,
        columns: dict[str, str | None] | None = None,
        transform: str | Callable[[Any], Any] | None = None,
        skip: SkipOption = None,
        allow_mix_change: bool = False,
        tokenizer: TokenizerChoice = None,
        max_length: int = 1024,
        batch_tokens: int | None = None,
        batches_per_step: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        dedup: Dedup = False,
        dedup_threshold: float = 0.6,
        decontaminate: Inputs | None = None,
        decontaminate_words: int = 13,
        num_workers: int = 0,
        window_size: int | str = "512MB",
        shuffle_buffer: int | str | None = None,
        cache_dir: str | Path | None = None,
        cache_limit: int | str | None = None,
        max_bad_fraction: float = 0.01,
        **unknown: Any,
    ) -> None:
        super().__init__()
        refuse_unknown(self, unknown)
        require_not_negative(num_workers=num_workers)
        require_positive(max_length=max_length, batch_tokens=batch_tokens, batches_per_step=batches_per_step)
        if val is not None and val_size:
            raise UserError("Both val and val_size are set. Keep one: set the other to null.")
        self.max_length, self.batch_tokens = max_length, default_budget(batch_tokens, max_length)
        require_room(self.max_length, self.batch_tokens)
        self.collating = Collating()
        options = CorpusOptions.of(locals())
        inputs = {"train": train, "val": val, "test": test, "predict": predict, "decontaminate": decontaminate}
        splits = Splits(options.cache(), self.make_finder, {"columns": columns, "transform": transform}, **inputs)
        self._pipeline = Pipeline(self, splits, options, batches_per_step, Skip.of(skip), allow_mix_change)
        self._given_tokenizer, self._workers = tokenizer, num_workers
        self._encoders: dict[bool, Encoder | None] = {}
        self._met: object = None

    # From a record to a batch.

    def encode(self, record: Any) -> Arrays | None:
        """One record of a file as flat arrays by name. They are cached until the code or a value that it uses changes.

        With `labels` (unshifted, -100 ignored) beside `input_ids`, each label is a target of the loss; without, the
        record is one. Return `None` to leave a record out, and raise `ValueError` or `KeyError` for a malformed one.
        In a built-in task, `super().encode(record)` gives the task's own arrays, or raises to leave the record out.
        Unless it is overridden, such a task's records go straight to its encoder: see `encoder_for_cache`.
        """
        if (context := self._context()).encoder is None:
            raise NotImplementedError(f"{type(self).__name__} must override encode.")
        (outcome,) = context.run_encoder([record])
        if not isinstance(outcome, Example):
            raise Rejected(outcome)
        return self._for_override(outcome)

    def encode_batch(self, records: list[Any]) -> Sequence[Arrays | None]:
        """What `encode` gives for each of many records. A built-in task tokenises them in bulk."""
        context = self._context()
        if getattr(self.encode, "__func__", None) is not TaskDataModule.encode or context.encoder is None:
            return [context.run_override(self.encode, record) for record in records]
        outcomes = context.run_encoder(records)
        return [self._for_override(each) if isinstance(each, Example) else None for each in outcomes]

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        """What an encoded record takes of `batch_tokens`, and its number of targets; or why it is left out."""
        length = len(record["input_ids"])
        targets = int((record["labels"][1:] != IGNORE).sum()) if "labels" in record else 1
        if length > self.max_length:
            return Dropped("too long", f"{length:,} tokens")
        return (length, targets) if length and targets else Dropped("no label")

    def collate(self, records: list[Columns]) -> Batch:
        """A micro-batch from what `encode` gave: sequences end to end in one row, and so is any other array."""
        return pack_records(records)

    # What a task may change besides. Most need none of it.

    def meet(self, model: ModelInfo) -> None:
        """Take from the module whatever the data's own settings leave open. Call `forget` if that changes records."""
        if self._given_tokenizer is None:
            self._given_tokenizer = model.tokenizer()

    def make_tokenizer(self, given: TokenizerChoice) -> PreTrainedTokenizerBase:
        """`self.tokenizer`, from the option or else the model's."""
        if given is None:
            raise UserError("The data has no tokenizer. Set tokenizer to a Hub name, a folder or bytes.")
        return load_tokenizer(given)

    def make_finder(self) -> Finder:
        """Which files of a folder are data, and how they are read."""
        return DATA_FILES

    def make_encoder(self, training: bool) -> Encoder | None:
        """What `encode` and `encode_batch` run. The cache runs it directly while neither is overridden."""
        return None

    def expand(self, stored: Columns) -> Columns:
        """A record as `encode` gives it, from the form in which the encoder stores it."""
        return stored

    def make_packer(self) -> Packer:
        return WholeRecords(self.batch_tokens)

    def records_of(self, unit: Unit) -> list[Columns]:
        """What `collate` gets for one of the packer's units, which may be a block of pieces of several records."""
        return unit

    def preview_of(self, batch: Batch) -> list[Sample]:
        return samples_of(batch, self.tokenizer)

    def resume_settings(self) -> dict[str, Any]:
        """All of the task's that decides its batches, and so must be the same on a resume."""
        return public_settings(self) | {"tokenizer": self._tokenizer_digest}

    def steps_per_batch(self) -> int:
        """How many steps in a row take the same micro-batches."""
        return 1

    def batches_at_once(self) -> int:
        """How many of a step's micro-batches are made together, so that the module can look at the later ones."""
        return 1

    # What the base offers.

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self._meet_module()
        return self._tokenizer

    @property
    def data_pipeline(self) -> Pipeline:
        self._meet_module()
        return self._pipeline

    def introduce(self, model: ModelInfo) -> None:
        """Tell the data of its module, as a Trainer does. A task takes its part in `meet`."""
        self._pipeline.run_for(model.max_tokens)
        self.meet(model)

    def forget(self) -> None:
        """Drop the encoders and every `cached_property`, since a setting that they were made from has changed."""
        self._pipeline.start_over(self._pipeline.splits.pins)
        self._encoders = {}
        for name in _cached_names(self):
            delattr(self, name)

    def encoder_for_cache(self, training: bool) -> Encoder:
        encoder = self._encoder(training)
        return OverrideEncoder(self, encoder) if encoder is None or self._overrides_encoding() else encoder

    def description(self) -> dict[str, Any]:
        """For a model card: the `settings`, the `unit` of lengths, and the `hub_datasets` that `train` names."""
        pipeline = self._pipeline
        shared = {name: getattr(pipeline.options, name) for name in ("val_size", "seed", "shuffle", "dedup")}
        shared["batches_per_step"] = pipeline.position.step_size(self.trainer)
        names = (hub_repository(entry.source) for entry in pipeline.splits.listing("train", self.trainer))
        return {
            "settings": public_settings(self) | shared,
            "unit": self.unit,
            "hub_datasets": sorted({*filter(None, names)}),
        }

    def report(self) -> dict[str, Any]:
        """Read all the data, and count what is kept and what is dropped, by reason and by source.

        A notebook, and `print`, show the dict as tables.
        """
        self._notice_edits()
        return Report(self.data_pipeline.corpora(), self.unit, self._text_of)

    def preview(self, count: int = 3) -> list[Sample]:
        """The first sequences of training, each a list of `(text, trained)`. A notebook, and `print`, show a table."""
        self._notice_edits()
        training = self.data_pipeline.stream()
        steps = Stream(training.corpus, training.packer, prefetch=False).steps(
            Cursor(training.corpus.beginning), 1, 0, 1
        )
        batches = (self._collate(True, each.read(), each.seed) for _, (each,) in steps)
        samples = (sample for batch in batches for sample in self.preview_of(batch))
        return Preview(islice(samples, max(count, 0)), self.roles)

    def records_at(self, step: int) -> list[dict[str, Any]]:
        """The `file`, `line`, `source`, `tokens` and `micro_batch` of each record of an optimiser step, from 1.

        After a `fit`, the steps are those of its Trainer. No batch is made for this, and no model is needed.
        """
        pipeline, trainer = self.data_pipeline, self.trainer
        start = Start(pipeline.position.step_size(trainer), loop.steps_an_epoch(trainer) if trainer else None)
        return records_at(pipeline, step, start)

    def worst_batch(self, first: BatchInfo, accumulation: int) -> WorstBatch:
        """The micro-batches that take the most memory, made from the longest record in the window of `first`."""
        own = self._overrides_encoding() or self._encoder(True) is None
        window = first.micro_batch.window
        stored = {name: values.copy() for name, values in window.columns(int(window.lengths.argmax())).items()}
        sizes = self.max_length, self.batch_tokens, min(self.batches_at_once(), accumulation)
        limits = Limits(self.measure, self.data_pipeline.stream().packer, *sizes)
        # Only the records of a built-in task on text are known to make sense at another length.
        stretches = not own and getattr(self, "images", None) is None
        return WorstBatch(stored if own else self.expand(stored), limits, stretches, self._collate_trial, first)

    def trial_batch(self, info: BatchInfo) -> Batch:
        """The micro-batch of `info`, for a pass from which nothing is kept."""
        units, info.sequences_a_record, info.is_trial = info.micro_batch.read(), len(self.roles), True
        info.records, info.pieces = len(units), sum(map(len, units))
        return self._collate(True, units, info.micro_batch.seed) | {"batch_info": info}

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        self._meet_module()
        self._notice_edits()
        if stage == "fit":
            self.data_pipeline.begin_fit()

    def train_dataloader(self) -> BatchLoader:
        if self.trainer is None:
            self._notice_edits()
        pipeline = self.data_pipeline
        if self.trainer is not None and self.trainer.training:
            pipeline.position.align(self.trainer, type(self).__name__)
            pipeline.check()
        return self._loader(lambda: pipeline.position.rest_of_epoch(pipeline.stream(), self.trainer, self.unit), True)

    def val_dataloader(self) -> EVAL_DATALOADERS:
        if "val" in self.data_pipeline.splits or self.data_pipeline.options.val_size is not None:
            return self._loader(partial(self.data_pipeline.evaluation, "val"), False)
        if self.trainer is not None and self.trainer.state.fn != "fit":
            raise UserError("There is nothing to validate on. Set val or val_size.")
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    def test_dataloader(self) -> BatchLoader:
        return self._loader(partial(self.data_pipeline.evaluation, "test"), False)

    def predict_dataloader(self) -> BatchLoader:
        """A loss that gives no value for each record gets one record at a time."""
        module = self.trainer and self.trainer.lightning_module
        return self._loader(partial(self.data_pipeline.prediction, not splits_by_record(module)), False)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Lightning reads a batch ahead, so this is the first moment at which a batch is known to be trained on."""
        if (info := info_of(batch)) is not None and self.trainer is not None:
            torch.manual_seed(info.micro_batch.seed)
            if self.trainer.training:
                self._pipeline.position.hand_out(info, self.trainer)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._pipeline.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.data_pipeline.restore(state_dict)

    def teardown(self, stage: str) -> None:
        self._pipeline.close()

    def on_exception(self, exception: BaseException) -> None:
        self._pipeline.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None, "_met": None}

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        if self._given_tokenizer is not None:
            self._given_tokenizer = load_tokenizer(self._given_tokenizer)
        return self.make_tokenizer(self._given_tokenizer)

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    def _meet_module(self) -> None:
        """At the first need, since a task's own `setup` may use the tokenizer before it calls this one's."""
        if (module := self.trainer and self.trainer.lightning_module) is not None and module is not self._met:
            self._met = module
            self.introduce(ModelInfo.of(module))

    def _notice_edits(self) -> None:
        if self._pipeline.splits.is_outdated():
            self.forget()

    def _overrides_encoding(self) -> bool:
        """Whether a subclass has changed what the class with the encoder does. Records are then cached expanded."""
        owner = next(kind for kind in type(self).__mro__ if "make_encoder" in vars(kind))
        methods = {"encode": TaskDataModule, "encode_batch": TaskDataModule, "measure": owner}.items()
        return any(getattr(getattr(self, name), "__func__", 0) is not getattr(kind, name) for name, kind in methods)

    def _for_override(self, example: Example) -> dict[str, Any]:
        """Ids are stored in as few bits as they need, in which an override's -100 would wrap around."""
        arrays = self.expand(example.columns).items()
        return {name: values.astype(np.int32) if name.endswith("input_ids") else values for name, values in arrays}

    def _encoder(self, training: bool) -> Encoder | None:
        self._meet_module()
        if training not in self._encoders:
            self._encoders[training] = self.make_encoder(training)
        return self._encoders[training]

    def _context(self) -> Context:
        return current_context.get() or Context(self._encoder(True))

    def _collate(self, training: bool, units: list[Unit], seed: int) -> Batch:
        self.collating = Collating(seed, training)
        records = [record for unit in units for record in self.records_of(unit)]
        return self.collate(records if self._overrides_encoding() else list(map(self.expand, records)))

    def _text_of(self, stored: Columns) -> str:
        record = stored if self._overrides_encoding() else self.expand(stored)
        return "\n".join(str(self.tokenizer.decode(record[n].tolist())) for n in record if n.endswith("input_ids"))

    def _collate_trial(self, records: list[Columns]) -> Batch:
        self.collating = Collating()
        return self.collate(records)

    def _described(self, infos: Callable[[], Iterator[BatchInfo]]) -> Iterator[BatchInfo]:
        for number, info in enumerate(infos()):
            info.sequences_a_record = len(self.roles)
            if number == 0 and info.step is not None and self.trainer is not None and self.trainer.global_step == 0:
                info.worst = self.worst_batch(info, self.trainer.accumulate_grad_batches).of_data
            yield info

    def _loader(self, infos: Callable[[], Iterator[BatchInfo]], training: bool) -> BatchLoader:
        # The tokenizer is settled before the workers start, or each would read an alphabet for itself.
        _ = self.tokenizer
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        infos = partial(self._described, infos)
        return BatchLoader(infos, partial(self._collate, training), self._workers, on_gpu, self.batches_at_once())


def public_settings(data: TaskDataModule) -> dict[str, Any]:
    """A subclass's public attributes of plain types, since they may decide what its records become."""
    others = {*vars(LightningDataModule()), *_cached_names(data), "collating"}
    own = {name: value for name, value in vars(data).items() if name not in others and not name.startswith("_")}
    return {name: value for name, value in own.items() if is_plain(value)}


def _cached_names(data: TaskDataModule) -> list[str]:
    return [name for name in vars(data) if isinstance(getattr(type(data), name, None), cached_property)]
