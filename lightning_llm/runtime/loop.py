"""How long a run is, in optimiser steps, and whether it has ended."""

import math
from collections.abc import Iterator

from lightning import Trainer

from lightning_llm.data.stream import Step
from lightning_llm.runtime.budget import TokenBudget


def steps_an_epoch(trainer: Trainer) -> int | None:
    """The most steps that `limit_train_batches` allows. `overfit_batches` and `fast_dev_run` also set that limit."""
    return steps_within(trainer.limit_train_batches, trainer.accumulate_grad_batches)


def steps_within(limit: int | float | None, accumulation: int) -> int | None:
    """A `limit_train_batches` in steps, rounded up. None unless it is a number of batches."""
    return -(-limit // accumulation) if isinstance(limit, int) else None


def limit_to_whole_steps(trainer: Trainer) -> None:
    """Round `limit_train_batches` up, or Lightning would step on the part of a step that fits the limit."""
    if (steps := steps_an_epoch(trainer)) is not None:
        trainer.limit_train_batches = steps * trainer.accumulate_grad_batches


def steps_in_run(trainer: Trainer, step: Step | None, steps_taken: int) -> float | None:
    """What a schedule runs over: the steps that `max_tokens` will take, else `max_steps`, else those of the epochs."""
    return next(_ends(trainer, step, steps_taken), None)


def last_step(trainer: Trainer, step: Step | None, steps_taken: int) -> float | None:
    """Where the first of those three will end the run."""
    return min(_ends(trainer, step, steps_taken), default=None)


def _ends(trainer: Trainer, step: Step | None, steps_taken: int) -> Iterator[float]:
    budget = getattr(trainer.lightning_module, "token_budget", None)
    if isinstance(budget, TokenBudget) and (steps := budget.steps_in_run(steps_taken)) is not None:
        yield steps
    if trainer.max_steps >= 0:
        yield trainer.max_steps
    if (steps := _steps_of_epochs(trainer, step, steps_taken)) is not None:
        yield steps


def _steps_of_epochs(trainer: Trainer, step: Step | None, steps_taken: int) -> float | None:
    """Judged by the steps so far."""
    if trainer.max_epochs is None or trainer.max_epochs < 0:
        return None
    if step is not None:
        return steps_taken * trainer.max_epochs / step.epochs_done
    if math.isinf(trainer.num_training_batches):
        return None
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) * trainer.max_epochs


def is_finished(trainer: Trainer, epochs_done: int | None = None) -> bool:
    epochs = trainer.current_epoch if epochs_done is None else epochs_done
    by_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs
    return by_epochs or 0 <= trainer.max_steps <= trainer.global_step


def ends_training(trainer: Trainer) -> bool:
    """At the end of a training batch: whether it is the run's last."""
    return is_finished(trainer, trainer.current_epoch + trainer.is_last_batch)
