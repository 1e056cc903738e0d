"""Lightning's stock strategies, adjusted in place so that each takes the step of a single process."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_llm.errors import UserError
from lightning_llm.runtime.distributed import on_first_rank
from lightning_llm.runtime.gradients import Gradient
from lightning_llm.runtime.strategies.base import ShardedStrategy
from lightning_llm.runtime.strategies.fsdp import Fsdp
from lightning_llm.runtime.strategies.shard_files import AnyCheckpointIO
from lightning_llm.runtime.strategies.zero import Zero


def adopt(trainer: Trainer) -> None:
    """Turn the Trainer's strategy into ours before it sets up. Only its class changes, so stock names still work."""
    strategy: Any = trainer.strategy
    # The launchers that work in a notebook are those that fork.
    if strategy.launcher is not None and strategy.launcher.is_interactive_compatible:
        # OpenMP's threads do not survive a fork, and a rank would wait for ever on those of its parent.
        torch.set_num_threads(1)
    if isinstance(strategy, ShardedStrategy):
        return
    if isinstance(strategy, FSDPStrategy):
        raise UserError(
            "FSDPStrategy is the first version of FSDP, which is not supported. For the second, use "
            "configs/trainer/fsdp.yaml, or in Python Lightning's ModelParallelStrategy."
        )
    for stock, ours in ((DeepSpeedStrategy, Zero), (ModelParallelStrategy, Fsdp)):
        if isinstance(strategy, stock):
            given = type(strategy)
            strategy.__class__ = ours if given is stock else type(given.__name__, (ours, given), {})
            return
    if type(strategy.checkpoint_io) in (TorchCheckpointIO, AnyCheckpointIO):
        strategy.checkpoint_io = AnyCheckpointIO(trainer)


def with_whole_weights(trainer: Trainer | None, work: Callable[[], None], *, awaited: bool = False) -> None:
    """The first rank does `work`, while its module has the whole trained model.

    Where there are shards to gather, or if it is to be `awaited`, every rank must call this, and waits for the first.
    """
    if trainer is not None and isinstance(trainer.strategy, ShardedStrategy):
        trainer.strategy.with_whole_weights(work, awaited)
    elif trainer is not None and awaited:
        on_first_rank(trainer, work)
    elif trainer is None or trainer.is_global_zero:
        work()


def gradient_of(trainer: Trainer) -> Gradient:
    """The gradient under the Trainer's strategy. It is complete just before the optimiser's step."""
    if isinstance(trainer.strategy, ShardedStrategy):
        return trainer.strategy.gradient()
    return Gradient(trainer.lightning_module.parameters())


def sharding_weights(trainer: Trainer | None) -> ShardedStrategy | None:
    """The Trainer's strategy, if it shards the weights."""
    strategy = trainer and trainer.strategy
    return strategy if isinstance(strategy, ShardedStrategy) and strategy.shards_weights else None
