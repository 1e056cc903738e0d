"""The gradient of an optimiser step, once all its micro-batches have been added up over all ranks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_llm.compat.deepspeed import gradient_norm, intercept_steps
from lightning_llm.compat.torch import multiply_each


class Gradient:
    """A gradient that every rank holds whole."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._weights = list(weights)

    def norm(self) -> Tensor:
        """The norm over all ranks. Ask for it before any change to the gradient."""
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
    """FSDP's gradient, of which every rank holds some rows for each weight."""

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
    """ZeRO's gradient. A rank's slices are visible only inside the optimiser's step, so changes wait until then."""

    def __init__(self, engine_optimizer: Any, optimizer: torch.optim.Optimizer) -> None:
        self._zero = engine_optimizer
        intercept_steps(optimizer, self._prepare)
        self.begin()

    def begin(self) -> None:
        """Forget the changes that the last step asked for."""
        self._changes: list[Callable[[list[Tensor]], object]] = []
        self._is_dropped = False

    def norm(self) -> Tensor:
        return gradient_norm(self._zero)

    def drop(self) -> None:
        self._is_dropped = True

    def _change(self, change: Callable[[list[Tensor]], object]) -> None:
        self._changes.append(change)

    def _prepare(self, parts: list[Tensor]) -> bool:
        for change in self._changes:
            change(parts)
        return not self._is_dropped


class UnusedWeights:
    """Lets DDP finish without the weights that a step does not use, then leaves those without a gradient.

    The vision tower of a model that trains on text is such a case. DDP waits for a gradient of every weight. Its own
    `find_unused_parameters` reads the device once more in each step, and warns on every model that has none.
    """

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._used = [0.0] * len(self._weights)
        self._hooks = [weight.register_hook(partial(self._note, number)) for number, weight in enumerate(self._weights)]

    def reaching_all(self, loss: Tensor) -> Tensor:
        return reaching(loss, self._weights)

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


def reaching(loss: Tensor, weights: Iterable[nn.Parameter]) -> Tensor:
    """The same loss, whose backward pass comes by each of `weights`, be it with no gradient."""
    same: Tensor = _Reach.apply(loss, *weights)
    return same


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, *[None] * (len(ctx.needs_input_grad) - 1)
