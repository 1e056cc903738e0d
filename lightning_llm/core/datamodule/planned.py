"""What the DataModules of text and speech share in training: the step's size, and the cursor of an exact resume."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_llm.compat.lightning import align_logger_step, set_position
from lightning_llm.console import say
from lightning_llm.core.datamodule.corpora import CorpusDataModule, Inputs
from lightning_llm.core.datamodule.loader import BatchLoader
from lightning_llm.core.datamodule.position import Position
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.stats import DataStats, announce, total
from lightning_llm.errors import UserError, require_positive, require_readable_version
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.checkpoint_state import require_same_settings


class PlannedDataModule(CorpusDataModule):
    """Every record once an epoch, in steps that do not depend on the hardware.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        batches_per_step: Micro-batches in one optimiser step, over all devices. It sets the Trainer's accumulation.
            Default: devices x `accumulate_grad_batches`; a resumed run keeps its own.
    """

    _version = 1
    """Of the state. A task raises it when the same files give other records, and a resumed run keeps its own."""

    def __init__(self, train: Inputs | None = None, *, batches_per_step: int | None = None, **kwargs: Any) -> None:
        super().__init__(train, **kwargs)
        require_positive(batches_per_step=batches_per_step)
        self._chosen_batches_per_step = self._batches_per_step = batches_per_step
        self._position = Position()
        self._restored = False
        self._announced: DataStats | None = None

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self._announced = None
        self._meet_current()
        if self.trainer is not None and self.trainer.overfit_batches:  # type: ignore[attr-defined]
            self._options = replace(self._options, shuffle=False)
        if self.trainer is not None and self.trainer.global_step == 0:
            self._position, self._restored = Position(), False
            self._set_step_size(self._chosen_batches_per_step, keep_accumulation=True)
            self._follow(type(self)._version)
            self._start_over({})
        # Remote sources wait for the checkpoint, which may have pinned them. Local mistakes show before a model loads.
        if self._splits.are_local:
            self._check_data()

    def train_dataloader(self) -> BatchLoader:
        if self.trainer is not None and self.trainer.training:
            if self.trainer.global_step > 0 and not self._restored and self._cursor() == Cursor():
                raise UserError(
                    f"The checkpoint does not say where {type(self).__name__} stood, so resuming would repeat data. "
                    "To start a new run from its weights, export it and give that folder as model."
                )
            loop.limit_to_whole_steps(self.trainer)
            cursor = self._cursor()
            set_position(self.trainer, cursor.start.epoch, cursor.step_in_epoch)
            self._check_data()
        return self._loader(self._training_slots, self._collate)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Lightning reads a batch ahead, so this is the first moment at which a batch is known to be trained on."""
        slot = info_of(batch)
        if slot is not None and self.trainer is not None:
            torch.manual_seed(slot.micro_batch.seed)
            if self.trainer.training:
                self._position.hand_out(slot, self.trainer.global_step)
                align_logger_step(self.trainer)
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._training is None:
            return {}
        return {
            "version": self._version,
            "cursor": self._cursor().to_plain(),
            "settings": self._plan_settings() | {"batches_per_step": self._step_size()},
            "pins": self._splits.pins,
            "state_folder": self._training.corpus.state_folder.name,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_readable_version("This checkpoint", state_dict["version"], type(self)._version)
        if state_dict["version"] < type(self)._version:
            say(
                "This run began with an earlier version of lightning_llm, and goes on choosing its records as that did."
            )
        self._follow(state_dict["version"])
        if state_dict["pins"]:
            self._start_over(state_dict["pins"])
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        saved = state_dict["settings"]
        step_size = self._chosen_batches_per_step or saved["batches_per_step"]
        self._set_step_size(step_size, keep_accumulation=False)
        now = self._plan_settings() | {"batches_per_step": step_size}
        require_same_settings(saved, now, opaque=("train", "tokenizer"))
        corpus = self._stream().corpus
        corpus.state_folder = corpus.state_folder.with_name(Path(state_dict["state_folder"]).name)
        self._position, self._restored = Position(Cursor.from_plain(state_dict["cursor"])), True

    def _follow(self, version: int) -> None:
        if version != self._version:
            self._version = version
            self._forget()
            self._start_over(self._splits.pins)

    def _plan_settings(self) -> dict[str, Any]:
        return super()._plan_settings() | {"limit_train_batches, in steps,": self._steps_an_epoch()}

    def _steps_an_epoch(self) -> int | None:
        return None if self.trainer is None else loop.steps_an_epoch(self.trainer)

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

    def _training_slots(self) -> Iterator[BatchInfo]:
        if self.trainer is not None and self.trainer.training and loop.is_finished(self.trainer):
            return
        if self.trainer is not None and (self.trainer.max_epochs or 0) > 0:
            self._stream().last_epoch = (self.trainer.max_epochs or 0) - 1
        self._stream().steps_an_epoch = self._steps_an_epoch()
        for step, micro_batches in self._stream().steps(self._cursor(), self._step_size(), *self._place_in_job()):
            if step.before.start.epoch == 0:
                name = "train" if step.all_counted else "train, so far"
                self._announced = announce(name, total(step.tallies), self._unit, self._announced)
            for micro_batch in micro_batches:
                yield BatchInfo(micro_batch, step, ends_step=micro_batch is micro_batches[-1])
        if self.trainer is None:
            self._position = Position(step.after)
