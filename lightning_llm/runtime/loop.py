"""All that reaches into Lightning's loops. It is written against Lightning 2.6."""

import math
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher

from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.stream import Step


def align_with_cursor(trainer: Trainer, cursor: Cursor) -> None:
    """Set the loops' counters from the cursor.

    Lightning's own would step early after a change of accumulation, and gain or lose an epoch after `max_steps`.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    accumulation = trainer.accumulate_grad_batches
    for progress in (fit_loop.epoch_progress, epoch_loop.batch_progress, epoch_loop.val_loop.batch_progress):
        progress.reset()
    fit_loop.epoch_progress.increment_by(cursor.start.epoch)
    epoch_loop.batch_progress.total.increment_by(trainer.global_step * accumulation)
    epoch_loop.batch_progress.current.increment_by(cursor.step_in_epoch * accumulation)
    epoch_loop.val_loop.restarting = False
    fit_loop._restarting = epoch_loop._restarting = trainer.global_step > 0


def steps_an_epoch(trainer: Trainer) -> int | None:
    """The most that `limit_train_batches` allows, which `overfit_batches` and `fast_dev_run` also set."""
    limit = trainer.limit_train_batches
    return -(-limit // trainer.accumulate_grad_batches) if isinstance(limit, int) else None


def limit_to_whole_steps(trainer: Trainer) -> None:
    """Lightning would step on the part of a step that fits the limit."""
    if (steps := steps_an_epoch(trainer)) is not None:
        trainer.limit_train_batches = steps * trainer.accumulate_grad_batches


def align_logger_step(trainer: Trainer) -> None:
    """Lightning counts a step that never was when it resumes at a validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def resume_by_default(trainer: Trainer, checkpoint: Path | None) -> None:
    """From a `setup` hook: load `checkpoint`, unless the call that is under way was given a `ckpt_path`."""
    connector = trainer._checkpoint_connector

    def restore(given: Any = None, weights_only: bool | None = None) -> None:
        del connector._restore_modules_and_callbacks
        connector._restore_modules_and_callbacks(given or checkpoint, weights_only)

    connector._restore_modules_and_callbacks = restore  # type: ignore[method-assign, assignment]


def keep_signal_handlers(trainer: Trainer) -> None:
    """From a `setup` hook: leave out Lightning's handlers, which deadlock when the ranks run at different speeds."""
    connector = trainer._signal_connector

    def skip() -> None:
        del connector.register_signal_handlers

    connector.register_signal_handlers = skip  # type: ignore[method-assign]


def steps_in_run(trainer: Trainer, step: Step | None, steps_taken: int) -> float | None:
    """`max_steps`, else what the epochs will take: judged by the share of the data that `steps_taken` used up."""
    if trainer.max_steps >= 0:
        return trainer.max_steps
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


def just_stepped(trainer: Trainer) -> bool:
    """At the end of a training batch: whether the optimiser stepped on it."""
    return not trainer.fit_loop._should_accumulate()


def ends_training(trainer: Trainer) -> bool:
    """At the end of a training batch: whether it is the run's last."""
    return is_finished(trainer, trainer.current_epoch + trainer.is_last_batch)


def validate_by_steps(trainer: Trainer) -> None:
    """Tell the callbacks that watch a validation metric to expect it at validations, and not at each epoch's end."""
    trainer.check_val_every_n_epoch = None
    for callback in trainer.early_stopping_callbacks:
        if callback.monitor.startswith("val"):
            callback._check_on_train_epoch_end = False


def decide_validation(trainer: Trainer, decision: bool | None) -> bool:
    """At the end of a training batch: whether validation follows it. Without a `decision`, Lightning's rule holds."""
    epoch_loop = trainer.fit_loop.epoch_loop
    assert trainer.fit_loop._data_fetcher is not None
    if decision is None:
        decision = epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    validates = decision and trainer.enable_validation

    def once(data_fetcher: object) -> bool:
        del epoch_loop._should_check_val_fx
        return validates

    epoch_loop._should_check_val_fx = once  # type: ignore[method-assign]
    return validates and not epoch_loop.val_loop.skip


def validate_now(trainer: Trainer) -> None:
    """From `on_train_start`: the validation that would follow a training batch."""
    first_loop_iter = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first_loop_iter


def is_spawned(trainer: Trainer) -> bool:
    """Whether the ranks are children of the caller, whose module gets only their `state_dict()` when `fit` ends."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def is_forked(trainer: Trainer) -> bool:
    return getattr(trainer.strategy.launcher, "_start_method", None) == "fork"


def given_datasets(trainer: Trainer) -> list[Any]:
    """The datasets of the DataLoaders that were passed to the call that is under way."""
    loops: dict[Any, Any] = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    given = loops[trainer.state.fn]._data_source.instance if trainer.state.fn in loops else None
    return [getattr(loader, "dataset", loader) for loader in (given if isinstance(given, list | tuple) else [given])]
