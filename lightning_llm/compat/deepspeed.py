"""What ZeRO needs of DeepSpeed beyond its public interface. `zero` is an engine's optimiser, which wraps torch's."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn


def skip_shared_memory_op(ops: Any) -> None:
    """Tell `deepspeed.ops` to do without an op that would compile for minutes at the start of a CPU run."""
    ops.__compatible_ops__["deepspeed_shm_comm"] = False


def saving_with(engine: Any, write: Callable[[object, str], None]) -> AbstractContextManager[object]:
    """Within the block, the engine calls `write(content, path)` for each file of a checkpoint."""
    return patch.object(engine.checkpoint_engine, "save", write)


def gradient_norm(zero: Any) -> Tensor:
    """The norm of the gradient over all ranks, without the loss scale."""
    parts = zero._get_norm_groups() if hasattr(zero, "_get_norm_groups") else [zero.scaled_global_norm()]
    norms = torch.stack([torch.as_tensor(part).float().cpu() for part in parts])
    # DeepSpeed writes -1 for a norm that is not finite.
    norm: Tensor = norms.where(norms >= 0, torch.nan).norm() / zero.loss_scale
    return norm


def intercept_steps(optimizer: Any, prepare: Callable[[list[Tensor]], bool]) -> None:
    """Give `prepare` the gradients of each slice that ZeRO is about to update. It returns whether to go ahead."""
    update = optimizer.step

    def step(grad_scale: float = 1.0, **options: Any) -> None:
        parts = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        # Stage 3 leaves float16's unscaling to DeepSpeedCPUAdam.
        if grad_scale != 1:
            torch._foreach_mul_(parts, grad_scale)
        if prepare(parts):
            update(**options)

    optimizer.step = step


class FixedOrder:
    """Hands gradients on from the last weight to the first, as DDP does, with zeros for a weight that was not used.

    ZeRO-1 and ZeRO-2 add up the ranks' gradients by their order of arrival, whichever weights they belong to. With this
    the ranks may take different paths through a model, as with LayerDrop or experts that are modules of their own.
    """

    def __init__(self, zero: Any, weights: Iterable[nn.Parameter]) -> None:
        self._zero = zero
        groups = {weight: number for number, group in enumerate(zero.bit16_groups) for weight in group}
        self._order = [(weight, groups[weight]) for weight in weights if weight in groups][::-1]
        self._arrived: set[nn.Parameter] = set()
        self._handed = 0
        self._reduce = zero.reduce_independent_p_g_buckets_and_remove_grads
        self._finish = zero.independent_gradient_partition_epilogue
        zero.reduce_independent_p_g_buckets_and_remove_grads = self._on_arrival
        zero.independent_gradient_partition_epilogue = self._on_end_of_pass

    def _on_arrival(self, weight: nn.Parameter, _: int) -> None:
        self._arrived.add(weight)
        while self._handed < len(self._order) and self._order[self._handed][0] in self._arrived:
            self._reduce(*self._order[self._handed])
            self._handed += 1

    def _on_end_of_pass(self) -> None:
        for weight, group in self._order[self._handed :] if self._arrived else ():
            if self._zero.get_gradient_for_reduction(weight) is None:
                weight.grad = torch.zeros_like(weight)
                if self._zero.use_grad_accum_attribute:
                    self._zero._fill_param_grad_accum_attribute(weight)
            self._reduce(weight, group)
        self._arrived, self._handed = set(), 0
        self._finish()
