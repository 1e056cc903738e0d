"""What every task's DataModule shares: sources, the plan, and the cursor that makes a resume exact."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.datamodules.evaluation import Evaluation
from lightning_llm.datamodules.loader import SlotLoader
from lightning_llm.datamodules.position import Position
from lightning_llm.datamodules.records import RecordEncoder
from lightning_llm.datamodules.survey import Sample, samples_of, survey
from lightning_llm.engine.corpus import Corpus, CorpusOptions
from lightning_llm.engine.cursor import Cursor
from lightning_llm.engine.dataset import Batch, scratch_folder
from lightning_llm.engine.encoding import Encoder
from lightning_llm.engine.hashing import digest
from lightning_llm.engine.packing import Packer, WholeRecords, default_budget, require_room
from lightning_llm.engine.sizes import parse_size
from lightning_llm.engine.sources import Source
from lightning_llm.engine.stream import Stream, Unit
from lightning_llm.engine.tally import Tally, announce, total
from lightning_llm.errors import UserError, require_positive
from lightning_llm.runtime import loop
from lightning_llm.runtime.checkpoints import FORMAT_VERSION, is_plain, require_known_version, require_same_settings
from lightning_llm.runtime.slot import Slot, slot_of
from lightning_llm.text.packed import pack_row
from lightning_llm.text.tokenizer import load_tokenizer, tokenizer_digest

Inputs = str | Source | Path | list[str | Source | Path]


class TaskDataModule(LightningDataModule):
    """Every record once an epoch, in steps that do not depend on the hardware.

    A new task overrides `encode`, and `collate` if its batches are not packed rows of ids and labels.

    Args:
        train: A file, folder, glob or `Source`, or a list of them.
        val: The same, for validation.
        test: The same, for testing.
        val_size: Instead of `val`: hold this many records out of `train`. No copy of one stays in training.
        tokenizer: A Hub name, a folder, or `bytes`. Default: the model's, or `bytes` for a model from a config.
        max_length: The longest sequence, in tokens.
        batch_tokens: The budget of one micro-batch. Default: 4096, or `max_length` if that is more.
        batches_per_step: Micro-batches in one optimiser step, over all devices. It sets the Trainer's accumulation.
            Default: devices x `accumulate_grad_batches`; a resumed run keeps its own.
        seed: Decides the order of the data, the held-out records and dropout.
        shuffle: Off, records come in file order.
        dedup: Train on only one copy of equal records.
        num_workers: Processes that collate for each rank. They never change a batch.
        window_size: How much of the files, as stored, is shuffled together. Memory follows it.
        cache_dir: Where prepared data is kept. Default: `$LIGHTNING_LLM_CACHE`, else `~/.cache/lightning_llm`.
        max_bad_fraction: The share of malformed records to skip and report before the run stops.
    """

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        val: Inputs | None = None,
        test: Inputs | None = None,
        val_size: int | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        max_length: int = 1024,
        batch_tokens: int | None = None,
        batches_per_step: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        dedup: bool = False,
        num_workers: int = 0,
        window_size: int | str = "512MB",
        cache_dir: str | Path | None = None,
        max_bad_fraction: float = 0.01,
    ) -> None:
        super().__init__()
        require_positive(max_length=max_length, batch_tokens=batch_tokens, batches_per_step=batches_per_step)
        if num_workers < 0:
            raise UserError(f"num_workers is {num_workers}, but it must be zero or above.")
        if val is not None and val_size:
            raise UserError("Both val and val_size are set. Keep one: set the other to null.")
        self.max_length = max_length
        self.batch_tokens = default_budget(batch_tokens, max_length)
        require_room(self.max_length, self.batch_tokens)
        window = parse_size("window_size", window_size)
        self._options = CorpusOptions(seed, shuffle, dedup, window, cache_dir, max_bad_fraction, val_size or None)
        self._inputs = {"train": train, "val": val, "test": test}
        self._tokenizer = tokenizer
        self._chosen_batches_per_step = self._batches_per_step = batches_per_step
        self._workers = num_workers
        self._position = Position()
        self._restored = False
        self._training: Stream | None = None

    def encode(self, record: Any) -> Mapping[str, Any] | None:
        """One record of a file as flat arrays by name, among them `input_ids`. Its result is cached.

        With `labels` (unshifted, -100 ignored), each label is a target of the loss; without, the record is one.
        Return `None` to leave a record out, and raise `ValueError` or `KeyError` for a malformed one. A record
        longer than `max_length` is left out. All three are counted.
        """
        raise NotImplementedError(f"{type(self).__name__} must override encode.")

    def collate(self, records: list[Mapping[str, NDArray[Any]]]) -> dict[str, Any]:
        """A micro-batch from what `encode` gave: sequences end to end in one row, and so is any other array."""
        labels = [record["labels"] for record in records] if "labels" in records[0] else None
        batch = pack_row([record["input_ids"] for record in records], labels)
        others = records[0].keys() - batch.keys()
        return batch | {name: torch.from_numpy(np.concatenate([record[name] for record in records])) for name in others}

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self._default_to_tokenizer_of(self.trainer and self.trainer.lightning_module)
        if self._tokenizer is None:
            raise UserError("The data has no tokenizer. Set tokenizer to a Hub name, a folder or bytes.")
        self._tokenizer = load_tokenizer(self._tokenizer)
        return self._tokenizer

    def report(self) -> dict[str, Any]:
        """Read all the data, and count what is kept and what is dropped, by reason and by source."""
        given = [split for split in ("val", "test") if self._inputs[split] is not None]
        return survey(self._stream().corpus) | {split: survey(self._corpus(split)) for split in given}

    def preview(self, count: int = 3) -> list[Sample]:
        """The first sequences of training, as stretches of text with whether each is trained on."""
        jobs = (job for _, jobs in self._stream().steps(Cursor(), 1, 0, 1) for job in jobs)
        batches = (self._collate(job.read(), job.seed) for job in jobs)
        return list(islice((sample for batch in batches for sample in samples_of(batch, self.tokenizer)), count))

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self._training = None
        self._stream()
        if self._inputs["val"] is not None:
            self._evaluation("val").check()
        if self.trainer is not None and self.trainer.global_step == 0:
            self._position, self._restored = Position(), False
            self._set_step_size(self._chosen_batches_per_step, keep_accumulation=True)

    def teardown(self, stage: str) -> None:
        if self._training is not None:
            self._training.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> SlotLoader:
        if self.trainer is not None and self.trainer.training:
            if self.trainer.global_step > 0 and not self._restored and self._cursor() == Cursor():
                raise UserError(
                    f"The checkpoint does not say where {type(self).__name__} stood, so resuming would repeat data. "
                    "To start a new run from its weights, export it and give that folder as model."
                )
            loop.align_with_cursor(self.trainer, self._cursor())
        return self._loader(self._training_slots)

    def val_dataloader(self) -> EVAL_DATALOADERS:
        if self._inputs["val"] is not None or self._options.val_size is not None:
            return self._evaluation_loader("val")
        if self.trainer is not None and self.trainer.state.fn != "fit":
            raise UserError("There is nothing to validate on. Set val or val_size.")
        return []

    def test_dataloader(self) -> SlotLoader:
        return self._evaluation_loader("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Lightning reads a batch ahead, so this is the first moment at which a batch is known to be trained on."""
        slot = slot_of(batch)
        if slot is not None and self.trainer is not None:
            torch.manual_seed(slot.job.seed)
            if self.trainer.training:
                self._position.hand_out(slot, self.trainer.global_step)
                loop.align_logger_step(self.trainer)
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._training is None:
            return {}
        return {
            "version": FORMAT_VERSION,
            "cursor": self._cursor().to_plain(),
            "settings": self._plan_settings() | {"batches_per_step": self._step_size()},
            "state_folder": self._training.corpus.state_folder.name,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_version(state_dict)
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        saved = state_dict["settings"]
        step_size = self._chosen_batches_per_step or saved["batches_per_step"]
        now = self._plan_settings() | {"batches_per_step": step_size}
        require_same_settings(saved, now, opaque=("train", "tokenizer"))
        corpus = self._stream().corpus
        corpus.state_folder = corpus.state_folder.with_name(Path(state_dict["state_folder"]).name)
        self._position, self._restored = Position(Cursor.from_plain(state_dict["cursor"])), True
        self._set_step_size(step_size, keep_accumulation=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None, "_training": None}

    def _default_to_tokenizer_of(self, module: object) -> None:
        if self._tokenizer is None:
            self._tokenizer = getattr(module, "tokenizer", None)

    def _encoder(self) -> Encoder:
        return RecordEncoder(self.encode, self.max_length, (tokenizer_digest(self.tokenizer), self._task_settings()))

    def _packer(self) -> Packer:
        return WholeRecords(self.batch_tokens)

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return self.collate([record for (record,) in units])

    def _task_settings(self) -> dict[str, Any]:
        """A subclass's public attributes of plain types, since they may decide what its records become."""
        shared = vars(LightningDataModule()).keys() | {"max_length", "batch_tokens"}
        own = {name: value for name, value in vars(self).items() if name not in shared and not name.startswith("_")}
        return {name: value for name, value in own.items() if is_plain(value)}

    def _plan_settings(self) -> dict[str, Any]:
        """All that decides the order and content of the steps."""
        options = self._options
        return {
            "train": self._stream().corpus.listing_digest,
            "tokenizer": self._tokenizer_digest,
            "max_length": self.max_length,
            "batch_tokens": self.batch_tokens,
            **{name: getattr(options, name) for name in ("val_size", "seed", "shuffle", "dedup", "window_size")},
            **self._task_settings(),
        }

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    @cached_property
    def _shared_encoder(self) -> Encoder:
        return self._encoder()

    def _corpus(self, split: str) -> Corpus:
        inputs = self._inputs[split]
        if inputs is None:
            raise UserError(f"{split} is not set. Give it a file, a folder or a glob.")
        options = self._options if split == "train" else self._options.for_evaluation()
        return Corpus(inputs, self._shared_encoder, options, scratch_folder(self))

    def _stream(self) -> Stream:
        if self._training is None:
            corpus = self._corpus("train")
            self._training = Stream(corpus, self._packer())
            if self.trainer is not None and "://" not in str(self.trainer.default_root_dir):
                name = digest(self._plan_settings(), self._shared_encoder.key, corpus.version_digest())[:16]
                corpus.state_folder = Path(self.trainer.default_root_dir).resolve() / "data_state" / name
        return self._training

    def _set_step_size(self, batches_per_step: int | None, *, keep_accumulation: bool) -> None:
        self._batches_per_step = batches_per_step
        if self.trainer is None or batches_per_step is None:
            return
        given, devices = self.trainer.accumulate_grad_batches, self.trainer.world_size
        needed = -(-batches_per_step // devices)
        if keep_accumulation and given not in (1, needed):
            raise UserError(
                f"batches_per_step is {batches_per_step}, which on {devices} device(s) needs an accumulation of "
                f"{needed}, but trainer.accumulate_grad_batches is {given}. Leave accumulate_grad_batches unset."
            )
        self.trainer.accumulate_grad_batches = needed

    def _step_size(self) -> int:
        default = self.trainer.world_size * self.trainer.accumulate_grad_batches if self.trainer else 1
        return self._batches_per_step or default

    def _cursor(self) -> Cursor:
        return self._position.cursor(self.trainer.global_step if self.trainer else 0)

    def _place_in_job(self) -> tuple[int, int]:
        if self.trainer is not None:
            return self.trainer.global_rank, self.trainer.world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def _training_slots(self) -> Iterator[Slot]:
        if self.trainer is not None and self.trainer.training and loop.is_finished(self.trainer):
            return
        announced: Tally | None = None
        for step, jobs in self._stream().steps(self._cursor(), self._step_size(), *self._place_in_job()):
            if step.before.start.epoch == 0:
                announced = announce("train", total(step.tallies), announced)
            for job in jobs:
                yield Slot(job, step, ends_step=job is jobs[-1])
        if self.trainer is None:
            self._position = Position(step.after)

    def _evaluation(self, split: str) -> Evaluation:
        if split == "val" and self._inputs[split] is None:
            return Evaluation(split, self._stream().corpus, held_out=True)
        return Evaluation(split, self._corpus(split), held_out=False)

    def _evaluation_loader(self, split: str) -> SlotLoader:
        evaluation = self._evaluation(split)
        return self._loader(lambda: evaluation.slots(self._packer(), *self._place_in_job()))

    def _loader(self, slots: Callable[[], Iterator[Slot]]) -> SlotLoader:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return SlotLoader(slots, self._collate, self._workers, pin_memory=on_gpu)
