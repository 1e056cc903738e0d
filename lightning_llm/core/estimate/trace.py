"""The memory and the arithmetic of a module's real training step, from a fit on fake tensors."""

import gc
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning import Callback, LightningDataModule, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from torch import Tensor, nn

from lightning_llm.compat.torch import tree_leaves
from lightning_llm.console import silenced
from lightning_llm.core.module.base import BaseModule
from lightning_llm.core.module.task import TaskModule
from lightning_llm.data.dataset import Batch
from lightning_llm.modeling.fake import FakeTensors, faking
from lightning_llm.modeling.loading.layers import layers_of
from lightning_llm.modeling.loading.lora import base_of, has_adapter
from lightning_llm.modeling.loading.quantization import shape_of
from lightning_llm.modeling.packed.flops import Count, counting
from lightning_llm.modeling.state import overridden, quiet


class Memory(NamedTuple):
    """The bytes of a device at its peak. `weights` holds a reference's too, and `activations` all that is left."""

    weights: int
    gradients: int
    optimizer: int
    activations: int


@dataclass(frozen=True)
class Trace:
    peaks: list[Memory]
    """One for each of the worst micro-batches."""
    flops: float
    """Of the typical micro-batch."""
    parameters: int
    trained_parameters: int
    trained_bytes: int
    saved_bytes: int
    """The weights that a checkpoint holds."""
    gathered_bytes: int
    """What is whole at once where weights are sharded: two layers of each model, and all outside its layers."""


def trace(
    module: BaseModule,
    data: LightningDataModule,
    typical: Batch,
    worst: Sequence[Batch],
    precision: Any,
    as_on_gpu: bool,
    accumulates: bool,
    is_enough: Callable[[Trace], bool] = lambda _: False,
) -> Trace:
    """A step on `typical` gives the optimiser its state, and then each of `worst` takes one until a peak `is_enough`.

    With `accumulates`, each meets the gradients of the one before. `module` is used up.
    """
    if isinstance(module, TaskModule):
        module.torch_compile = False
        # A demo model must train on real tensors.
        TaskModule.setup(module, "fit")
    # The data has been read already. Nothing may be prepared from fake tensors, or the cache would keep it.
    changes: list[Any] = [(data, "setup", _nothing), (data, "train_dataloader", lambda: iter([typical, *worst]))]
    changes += [(data, "on_before_batch_transfer", lambda batch, _: batch)]
    changes += [(module, name, _nothing) for name in ("zero_grad", "optimizer_zero_grad") if accumulates]
    with _unheard(), overridden(changes), counting() as count, faking(as_on_gpu) as tensors:
        # A mixed float16 takes the same memory, and a CPU has none.
        precision = "bf16-mixed" if precision in ("16-mixed", "16", 16) else precision
        off: Any = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        once: Any = {"max_steps": 1 + len(worst), "limit_val_batches": 0, "plugins": LightningEnvironment()}
        reading = _Reading(tensors, count, is_enough)
        Trainer(accelerator="cpu", devices=1, precision=precision, callbacks=reading, **off, **once).fit(module, data)
    return reading.traces[-1]


class _Reading(Callback):
    def __init__(self, tensors: FakeTensors, count: Count, is_enough: Callable[[Trace], bool]) -> None:
        self._tensors, self._count, self._is_enough = tensors, count, is_enough
        self._flops, self._weights = 0.0, 0
        self._peaks: list[Memory] = []
        self.traces: list[Trace] = []

    def on_train_batch_start(self, *_: Any) -> None:
        gc.collect()
        self._tensors.reset_peak()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        state = _size(tree_leaves([dict(optimizer.state) for optimizer in trainer.optimizers]))
        if batch_idx == 0:
            # By now a reference has its precision too.
            gc.collect()
            self._flops, self._weights = self._count.flops, self._tensors.live - state - _size(gradients)
            return
        held = self._weights, _size(each for each in gradients if self._tensors.was_there_at_peak(each)), state
        self._peaks.append(Memory(*held, self._tensors.peak - sum(held)))
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        saved = _size(trained if has_adapter(module.model) else module.parameters())
        gathered = sum(_gathered(base_of(owner.model)) for owner in module.model_owners())
        sizes = _count_of(module.parameters()), _count_of(trained), _size(trained), saved, gathered
        self.traces.append(Trace(list(self._peaks), self._flops, *sizes))
        trainer.should_stop = self._is_enough(self.traces[-1])


def _size(values: Iterable[object]) -> int:
    storages = (value.untyped_storage() for value in values if isinstance(value, Tensor))
    return sum(storage.nbytes() for storage in {id(storage): storage for storage in storages}.values())


def _count_of(weights: Iterable[nn.Parameter]) -> int:
    return sum(math.prod(shape_of(weight)) for weight in weights)


def _gathered(model: nn.Module) -> int:
    layers = [_size(layer.parameters()) for layer in layers_of(model)]
    return _size(model.parameters()) - sum(layers) + sum(sorted(layers)[-2:])


def _nothing(*_: object, **__: object) -> None:
    return None


@contextmanager
def _unheard() -> Iterator[None]:
    """Whatever this fit would say is about a CPU, and a run that nobody asked for."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), quiet(), silenced():
            yield
    finally:
        logging.disable(before)
