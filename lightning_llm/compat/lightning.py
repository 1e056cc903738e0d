"""What this package needs of Lightning beyond its public interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher


def attached_trainer(module: LightningModule) -> Trainer | None:
    """The module's trainer, if it has one. The public property raises where it has none."""
    return module._trainer


def set_hyperparameter(module: Any, name: str, value: Any) -> None:
    """Changes what checkpoints save, and also what loggers are given, which is a copy from the constructor."""
    module.hparams[name] = module._hparams_initial[name] = value


def set_position(trainer: Trainer, epoch: int, step_in_epoch: int) -> None:
    """Set the loops' counters to a place in the data.

    The restored ones would step early after a change of accumulation, and gain or lose an epoch after `max_steps`.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    accumulation = trainer.accumulate_grad_batches
    for progress in (fit_loop.epoch_progress, epoch_loop.batch_progress, epoch_loop.val_loop.batch_progress):
        progress.reset()
    fit_loop.epoch_progress.increment_by(epoch)
    epoch_loop.batch_progress.total.increment_by(trainer.global_step * accumulation)
    epoch_loop.batch_progress.current.increment_by(step_in_epoch * accumulation)
    epoch_loop.val_loop.restarting = False
    fit_loop._restarting = epoch_loop._restarting = trainer.global_step > 0


def set_max_steps(trainer: Trainer, steps: int) -> None:
    """The Trainer's own property cannot be set."""
    trainer.fit_loop.epoch_loop.max_steps = steps


def align_logger_step(trainer: Trainer) -> None:
    """Reset the loggers' step. Lightning counts one too many when it resumes at a validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def resume_by_default(trainer: Trainer, checkpoint: Path | None) -> None:
    """From a `setup` hook: load `checkpoint`, unless the call that is under way was given a `ckpt_path`."""
    connector = trainer._checkpoint_connector

    def restore(given: Any = None, weights_only: bool | None = None) -> None:
        connector._restore_modules_and_callbacks(given or checkpoint, weights_only)

    _replace_once(connector, "_restore_modules_and_callbacks", restore)


def keep_signal_handlers(trainer: Trainer) -> None:
    """From a `setup` hook: leave out Lightning's handlers, which deadlock when the ranks run at different speeds."""
    _replace_once(trainer._signal_connector, "register_signal_handlers", lambda: None)


def just_stepped(trainer: Trainer) -> bool:
    """At the end of a training batch: whether the optimiser stepped on it."""
    return not trainer.fit_loop._should_accumulate()


def before_backward(trainer: Trainer, see: Callable[[Any], None]) -> None:
    """Show `see` the loss of the next backward pass as the loop holds it, which is before any loss scale."""
    own = trainer.strategy.pre_backward

    def pre_backward(closure_loss: Any) -> None:
        see(closure_loss)
        own(closure_loss)

    _replace_once(trainer.strategy, "pre_backward", pre_backward)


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
    _replace_once(epoch_loop, "_should_check_val_fx", lambda data_fetcher: validates)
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


def given_datasets(trainer: Trainer) -> list[Any]:
    """The datasets of the DataLoaders that were passed to the call that is under way."""
    loops: dict[Any, Any] = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    given = loops[trainer.state.fn]._data_source.instance if trainer.state.fn in loops else None
    return [getattr(loader, "dataset", loader) for loader in (given if isinstance(given, list | tuple) else [given])]


def shard_without_tensor_parallelism(strategy: ModelParallelStrategy) -> bool:
    """Make all ranks one data-parallel group. False if the user has asked the strategy for another layout."""
    ranks = strategy.num_nodes * strategy.num_processes
    if strategy._tensor_parallel_size not in ("auto", 1) or strategy._data_parallel_size not in ("auto", ranks):
        return False
    strategy._data_parallel_size, strategy._tensor_parallel_size = ranks, 1
    return True


def read_without_weights(checkpoint: Any, weights_only: bool) -> Any:
    """Read a path, a URL or an open file just as `load_from_checkpoint` does, but with tensors that take no memory."""
    return _load(checkpoint, "meta", weights_only)


def wrapping_lone_write(strategy: Strategy, run: Callable[[Callable[[], None]], object]) -> AbstractContextManager[Any]:
    """Within the block, a strategy whose first rank writes a checkpoint alone hands that write to `run`."""
    if type(strategy).save_checkpoint is not Strategy.save_checkpoint:
        return nullcontext()
    save = strategy.save_checkpoint
    return patch.object(strategy, "save_checkpoint", lambda *args, **kwargs: run(partial(save, *args, **kwargs)))


def _replace_once(owner: object, method: str, replacement: Callable[..., object]) -> None:
    """The next call of the method goes to `replacement`, and by then `owner` has its own method back."""

    def once(*args: Any, **kwargs: Any) -> object:
        delattr(owner, method)
        return replacement(*args, **kwargs)

    setattr(owner, method, once)
