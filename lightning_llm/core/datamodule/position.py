"""Where training stands in its stream, and how many micro-batches make one of its steps."""

from collections.abc import Iterator

import torch
from lightning import Trainer

from lightning_llm.compat.lightning import align_logger_step, set_position
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.stats import DataStats, announce, total
from lightning_llm.data.stream import Stream
from lightning_llm.errors import UserError
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo


class Position:
    """Follows the batches that reach the model, not those that are fetched. Half a step counts as not begun.

    `cursor` is that of a checkpoint. Without `batches_per_step`, the Trainer's accumulation and ranks make a step.
    """

    def __init__(self, batches_per_step: int | None, cursor: Cursor | None = None) -> None:
        self.chosen_step_size, self._is_restored = batches_per_step, cursor is not None
        self._before = self._after = cursor or Cursor()
        self._global_step = 0
        self._announced: DataStats | None = None

    def cursor(self, trainer: Trainer | None) -> Cursor:
        return self._after if trainer and trainer.global_step > self._global_step else self._before

    def step_size(self, trainer: Trainer | None) -> int:
        return self.chosen_step_size or (trainer.world_size * trainer.accumulate_grad_batches if trainer else 1)

    def set_accumulation(self, trainer: Trainer | None) -> None:
        """A new run refuses an accumulation that does not fit. A resumed one may be on other hardware, and sets it."""
        if trainer is None or self.chosen_step_size is None:
            return
        given, needed = trainer.accumulate_grad_batches, -(-self.chosen_step_size // trainer.world_size)
        if not self._is_restored and given not in (1, needed):
            raise UserError(
                f"batches_per_step is {self.chosen_step_size}, which on {trainer.world_size} device(s) needs an "
                f"accumulation of {needed}, but trainer.accumulate_grad_batches is {given}. "
                "Leave accumulate_grad_batches unset."
            )
        trainer.accumulate_grad_batches = needed

    def align(self, trainer: Trainer, data_name: str) -> None:
        """Set the Trainer's counters from the cursor, before it reads its first batch."""
        cursor = self.cursor(trainer)
        if trainer.global_step > 0 and not self._is_restored and cursor == Cursor():
            raise UserError(
                f"The checkpoint does not say where {data_name} stood, so resuming would repeat data. "
                "To start a new run from its weights, export it and give that folder as model."
            )
        loop.limit_to_whole_steps(trainer)
        set_position(trainer, cursor.start.epoch, cursor.step_in_epoch)

    def rest_of_epoch(self, stream: Stream, trainer: Trainer | None, unit: str) -> Iterator[BatchInfo]:
        if trainer is not None:
            if trainer.training and loop.is_finished(trainer):
                return
            if (epochs := trainer.max_epochs or 0) > 0:
                stream.last_epoch = epochs - 1
        stream.steps_an_epoch = loop.steps_an_epoch(trainer) if trainer else None
        taken = trainer.global_step if trainer else self._global_step
        steps = stream.steps(self.cursor(trainer), self.step_size(trainer), *place_in_job(trainer), taken)
        for step, micro_batches in steps:
            taken += 1
            if step.before.start.epoch == 0:
                name = "train" if step.all_counted else "train, so far"
                self._announced = announce(name, total(step.stats), unit, self._announced)
            for micro_batch in micro_batches:
                yield BatchInfo(micro_batch, step, ends_step=micro_batch is micro_batches[-1])
        if trainer is None:
            self._before = self._after = step.after
            self._global_step = taken

    def hand_out(self, info: BatchInfo, trainer: Trainer) -> None:
        if info.step is not None:
            self._before = info.step.before
            self._after = info.step.after if info.ends_step else info.step.before
            self._global_step = trainer.global_step
        align_logger_step(trainer)


def place_in_job(trainer: Trainer | None) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if trainer is not None:
        return trainer.global_rank, trainer.world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
