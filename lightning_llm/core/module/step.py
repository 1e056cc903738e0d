"""The optimiser step: its gradient is that of the summed loss over all ranks, divided by the number of targets."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_llm.core.module.metrics import Sums, Totals, summed_over_ranks
from lightning_llm.core.module.schedules import Schedule
from lightning_llm.core.module.skipping import Skips
from lightning_llm.data.stream import Step
from lightning_llm.errors import UserError
from lightning_llm.modeling.gpus import peak_flops
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.budget import TokenBudget
from lightning_llm.runtime.gradients import Gradient, UnusedWeights
from lightning_llm.runtime.hardware import peak_memory
from lightning_llm.runtime.strategies import gradient_of

# Stands in for a step's number of targets until it is known. A likely size keeps float16 gradients in range.
_GUESSED_TARGETS = 4096
# Read with a step's sums, under names that no task would give one of its own.
_NORM, _FLOPS, _SPLITS = " gradient norm", " flops", " splits"


class Stepper:
    """Takes the steps of one fit: `begin` and `add` for each micro-batch, then `finish`, then `clip`."""

    def __init__(
        self, trainer: Trainer, schedule: Schedule, peak_rate: float, skips: Skips, budget: TokenBudget
    ) -> None:
        if schedule.needs_length and trainer.max_steps < 0 and trainer.max_epochs == -1 and budget.limit is None:
            raise _no_length(schedule)
        self._trainer, self._schedule, self._peak_rate, self._skips = trainer, schedule, peak_rate, skips
        self._budget = budget
        self._group_rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
        is_ddp = isinstance(trainer.strategy.model, DistributedDataParallel)
        self._unused = UnusedWeights(trainer.lightning_module) if is_ddp else None
        self._totals = Totals()
        self._info: BatchInfo | None = None
        self.planned: Step | None = None
        self._gradient: Gradient | None = None
        self._norm = 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._began = time.perf_counter()

    def begin(self, info: BatchInfo | None) -> None:
        self._info, self.planned = info, info.step if info else None

    def add(self, sums: Sums, flops: float) -> None:
        """Count the micro-batch, or a part of it."""
        self._totals.add(sums | {_FLOPS: 0 if self._info and self._info.micro_batch.is_filler else flops, _SPLITS: 0})
        self._skips.note(self._info, sums["loss"])

    def count_split(self) -> None:
        self._totals.add({_SPLITS: 1})

    def scaled(self, loss: Tensor | float) -> Tensor:
        """From a summed loss to the one whose backward pass adds its share of the gradient."""
        # Lightning divides the loss by the accumulation, and DDP averages over ranks, so both are undone.
        undo = self._trainer.world_size * self._trainer.accumulate_grad_batches
        return torch.as_tensor(loss) * (undo / self._assumed_targets())

    def reaching_all(self, loss: Tensor) -> Tensor:
        return self._unused.reaching_all(loss) if self._unused else loss

    def finish(
        self, optimizer: Optimizer, metrics_of: Callable[[Mapping[str, float], str], dict[str, float]]
    ) -> dict[str, float]:
        """Correct the gradient for the true number of targets, set the learning rate, and give the step's metrics."""
        self._gradient = gradient = gradient_of(self._trainer)
        totals, memory = self._read(gradient)
        correction = self._assumed_targets() / max(totals["targets"], 1)
        self._norm, flops = totals.pop(_NORM) * correction, totals.pop(_FLOPS)
        self._skips.note_splits(self._trainer, int(totals.pop(_SPLITS)))
        if correction != 1:
            gradient.scale(correction)
        metrics = metrics_of(totals, "train")
        self._budget.count_step(self._trainer, totals.get("tokens"))
        metrics |= {"train/tokens": self._budget.trained or 0} if self._budget.limit else {}
        metrics |= {"train/learning_rate": self._set_learning_rate(optimizer), "train/grad_norm": self._norm}
        metrics |= self._use_of_hardware(totals.get("tokens", 0), flops, memory)
        if self._skips.decide(self._trainer, math.isfinite(metrics["train/loss"] + self._norm)):
            gradient.drop()
        elif self.planned and not self.planned.tokens:
            # All of its records are skipped. Momentum and decay would still move the weights.
            gradient.drop()
            metrics["train/loss"] = math.nan
        self._totals = Totals()
        mishaps = {"train/skipped_steps": self._skips.count, "train/split_batches": self._skips.splits}
        return metrics | {name: count for name, count in mishaps.items() if count}

    def clip(self, limit: float | None, algorithm: Any) -> None:
        """Lightning's own would compute the norm a second time, and refuses a fused optimiser in mixed precision."""
        if not limit or self._gradient is None or self._skips.in_a_row:
            return
        if algorithm == "value":
            self._gradient.clamp(limit)
        elif (factor := limit / (self._norm + 1e-6)) < 1:
            self._gradient.scale(factor)

    def close(self) -> None:
        if self._unused:
            self._unused.close()

    def _assumed_targets(self) -> int:
        return max(self.planned.targets, 1) if self.planned else _GUESSED_TARGETS

    def _read(self, gradient: Gradient) -> tuple[dict[str, float], float]:
        """All that the host needs of a step, in one read: its sums over the ranks, and the peak memory of any."""
        trainer, norm = self._trainer, gradient.norm()
        memories = [0.0] * trainer.world_size
        memories[trainer.global_rank] = peak_memory(trainer.strategy.root_device)
        own = self._totals.totals | {_NORM: norm if trainer.is_global_zero else 0}
        totals, others = summed_over_ranks(trainer, own, memories + (self._unused.take_uses() if self._unused else []))
        if self._unused:
            self._unused.drop(others[trainer.world_size :])
        return totals, max(others[: trainer.world_size])

    def _use_of_hardware(self, tokens: float, flops: float, memory: float) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        self._began += seconds
        metrics = {"train/tokens_per_second": tokens / seconds}
        if flops and (peak := peak_flops(self._trainer.strategy.root_device)):
            metrics["train/mfu"] = flops / (seconds * peak * self._trainer.world_size)
        return metrics | ({"train/peak_memory_gb": memory / 1e9} if memory else {})

    def _set_learning_rate(self, optimizer: Optimizer) -> float:
        taken = self._trainer.global_step
        total = loop.steps_in_run(self._trainer, self.planned, taken + 1)
        if total is None and self._schedule.needs_length:
            raise _no_length(self._schedule)
        factor = self._schedule.factor(taken, total or math.inf)
        for group, rate in zip(optimizer.param_groups, self._group_rates, strict=True):
            group["lr"] = rate * factor
        return self._peak_rate * factor


def _no_length(schedule: Schedule) -> UserError:
    what = "a warmup_steps below 1" if 0 < schedule.warmup_steps < 1 else f"the {schedule.name} schedule"
    return UserError(f"The run has no known length, which {what} needs. Set trainer.max_steps or max_tokens.")
