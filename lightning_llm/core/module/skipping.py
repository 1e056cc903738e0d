"""Steps whose loss or gradient is not finite: all ranks skip them together, and too many stop the run."""

import math

import torch
from lightning import Trainer
from torch import Tensor

from lightning_llm.console import say
from lightning_llm.errors import UserError
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.distributed import of_all_ranks

# Float16's loss scale starts high on purpose, and halves at each overflow.
_MOST_IN_A_ROW = 20
_MOST_NAMED = 5


class Skips:
    """It also keeps the run's other count of mishaps: `splits`, the micro-batches that were done again in parts."""

    def __init__(self) -> None:
        self.count = self.in_a_row = self.splits = 0
        self._losses: list[tuple[BatchInfo, Tensor]] = []

    def note(self, info: BatchInfo | None, loss: Tensor | float) -> None:
        """A micro-batch of the step under way."""
        if info is not None:
            self._losses.append((info, torch.as_tensor(loss).detach()))

    def note_splits(self, trainer: Trainer, count: int) -> None:
        """Those of the step under way, over all ranks."""
        if count and not self.splits:
            say(
                f"Memory ran out in step {trainer.global_step + 1:,}, so a micro-batch was done again in parts. "
                "train/split_batches counts such micro-batches."
            )
        self.splits += count

    def decide(self, trainer: Trainer, is_finite: bool) -> bool:
        """Whether to skip the step. `is_finite` is of the sums over all ranks, so it is the same on each."""
        losses, self._losses = self._losses, []
        if is_finite:
            self.in_a_row = 0
            return False
        self.count += 1
        self.in_a_row += 1
        step, records = trainer.global_step + 1, _suspects(trainer, losses)
        if self.in_a_row >= _MOST_IN_A_ROW:
            raise UserError(
                f"The loss or its gradient was not finite for {self.in_a_row} steps in a row, up to step "
                f"{step:,}.{records} Lower learning_rate, or train in bf16-mixed or 32-true precision."
            )
        say(f"Step {step:,} is skipped: its loss or gradient is not finite.{records}")
        return True


def _suspects(trainer: Trainer, losses: list[tuple[BatchInfo, Tensor]]) -> str:
    """Names the records of the micro-batches whose loss is to blame, on whichever rank. Else those of the step."""
    own = [(math.isfinite(loss), list(info.micro_batch.places())[:_MOST_NAMED]) for info, loss in losses]
    batches = [batch for of_rank in of_all_ranks(own, trainer.world_size) for batch in of_rank]
    if blamed := [place for is_finite, places in batches if not is_finite for place in places]:
        return f" The records of the micro-batches at fault begin with {', '.join(blamed[:_MOST_NAMED])}."
    places = [place for _, places in batches for place in places]
    return f" The step's records begin with {', '.join(places[:_MOST_NAMED])}." if places else ""
