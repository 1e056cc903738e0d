"""Weights that a step does not use, such as the vision tower of a model that trains on text.

DDP waits for a gradient of every weight. Its own `find_unused_parameters` reads the device once more in each step,
and warns on every model that has none.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class UnusedWeights:
    """Lets DDP finish without the unused weights, then leaves those without a gradient, as one process does."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._used = [0.0] * len(self._weights)
        self._hooks = [weight.register_hook(partial(self._note, number)) for number, weight in enumerate(self._weights)]

    def reaching_all(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass comes by every weight."""
        reaching: Tensor = _Reach.apply(loss, *self._weights)
        return reaching

    def take_uses(self) -> list[float]:
        """For each weight, 1 if this rank has given it a gradient since the last call."""
        used, self._used = self._used, [0.0] * len(self._weights)
        return used

    def drop(self, uses: list[float]) -> None:
        """Drop the gradients of weights that no rank used. With DDP's zeros an optimiser would still decay them."""
        for weight, count in zip(self._weights, uses, strict=True):
            if not count:
                weight.grad = None

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, number: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used[number] = 1.0


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, *[None] * (len(ctx.needs_input_grad) - 1)
