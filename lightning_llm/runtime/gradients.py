"""The gradient of an optimiser step, once all its micro-batches have been added up over all ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_llm.compat.torch import multiply_each


class Gradient:
    """Every rank holds all of it."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._weights = list(weights)

    def norm(self) -> Tensor:
        """Before any change."""
        return torch.nn.utils.get_total_norm(self._parts())

    def scale(self, factor: float) -> None:
        self._change(lambda parts: multiply_each(parts, factor))

    def clamp(self, bound: float) -> None:
        self._change(lambda parts: [part.clamp_(-bound, bound) for part in parts])

    def drop(self) -> None:
        """Make the optimiser's step change nothing, not even its momentum."""
        for weight in self._weights:
            weight.grad = None

    def _parts(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _change(self, change: Callable[[list[Tensor]], object]) -> None:
        if parts := self._parts():
            change(parts)


class ShardedGradient(Gradient):
    """Every rank holds some rows of each weight's."""

    def __init__(self, weights: Iterable[nn.Parameter], device: torch.device) -> None:
        super().__init__(weights)
        self._device = device

    def norm(self) -> Tensor:
        squares = super().norm().to(self._device, torch.float64).square()
        torch.distributed.all_reduce(squares)
        return squares.sqrt()

    def _parts(self) -> list[Tensor]:
        return [part.to_local() for part in super()._parts() if isinstance(part, DTensor)]


class ZeroGradient(Gradient):
    """DeepSpeed shows a rank's slices only to the optimiser inside its step, so changes wait until then."""

    def __init__(self, engine_optimizer: Any, optimizer: torch.optim.Optimizer) -> None:
        self._zero, self._optimizer, self._update = engine_optimizer, optimizer, optimizer.step
        optimizer.step = self._step  # type: ignore[method-assign, assignment]
        self.begin()

    def begin(self) -> None:
        self._changes: list[Callable[[list[Tensor]], object]] = []
        self._is_dropped = False

    def norm(self) -> Tensor:
        zero = self._zero
        parts = zero._get_norm_groups() if hasattr(zero, "_get_norm_groups") else [zero.scaled_global_norm()]
        norms = torch.stack([torch.as_tensor(part).float().cpu() for part in parts])
        # DeepSpeed writes -1 for a norm that is not finite.
        norm: Tensor = norms.where(norms >= 0, math.nan).norm() / zero.loss_scale
        return norm

    def drop(self) -> None:
        self._is_dropped = True

    def _change(self, change: Callable[[list[Tensor]], object]) -> None:
        self._changes.append(change)

    def _step(self, grad_scale: float = 1.0, **options: Any) -> None:
        """Called once for each slice. Stage 3 leaves float16's unscaling to DeepSpeedCPUAdam, as `grad_scale`."""
        if not self._is_dropped:
            parts = [weight.grad for group in self._optimizer.param_groups for weight in group["params"]]
            if grad_scale != 1:
                torch._foreach_mul_(parts, grad_scale)
            for change in self._changes:
                change(parts)
            self._update(**options)
