"""Trying the worst micro-batch before step 1, so that a run which cannot fit stops at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from lightning_llm.console import say
from lightning_llm.modeling.state import seeded
from lightning_llm.modeling.transfer import has_queue
from lightning_llm.runtime.out_of_memory import explaining, reclaim
from lightning_llm.runtime.strategies.base import ShardedStrategy

# An optimiser's state comes in many tensors, which need no long stretch of free memory.
_PIECE = 64 << 20


def is_worth_trying(trainer: Trainer) -> bool:
    """A CPU has no limit that a try would meet. A resumed run could not change the settings that decide its batches."""
    return has_queue(trainer.strategy.root_device) and trainer.global_step == 0


def try_worst(trainer: Trainer, batch: Any, run: Callable[[Any, int], int], state_bytes: float) -> None:
    """`run` makes both passes of a step's micro-batch of some number, and says in how many parts.

    The optimiser has no state before its first step, so `state_bytes` are kept free in its place.
    """
    module, device = trainer.lightning_module, trainer.strategy.root_device
    share = trainer.strategy.share_of_state if isinstance(trainer.strategy, ShardedStrategy) else 1
    size = int(state_bytes * share)
    with _without_trace(module, device), explaining(module, "before step 1, for the optimiser's state"):
        batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
        pieces = [min(_PIECE, size - start) for start in range(0, size, _PIECE)]
        kept_free = [torch.empty(piece, dtype=torch.uint8, device=device) for piece in pieces]
        # A step's second micro-batch meets the gradients of its first.
        parts = max(run(batch, number) for number in range(min(trainer.accumulate_grad_batches, 2)))
        del kept_free, batch
    if parts > 1:
        say(f"The largest micro-batch fits only in {parts} parts. With a lower batch_tokens the run would be faster.")


@contextmanager
def _without_trace(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the random state and any running statistics, and forget the gradients and the peak of memory."""
    saved = module.state_dict(keep_vars=True).keys()
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if name in saved}
    with seeded(0, device):
        yield
    module.zero_grad()
    for name, buffer in buffers.items():
        module.get_buffer(name).copy_(buffer)
    reclaim(device)
    if has_queue(device):
        torch.get_device_module(device).reset_peak_memory_stats(device)
