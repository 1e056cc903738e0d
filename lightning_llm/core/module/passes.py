"""The forward and backward pass of a micro-batch, done again in parts if memory runs out.

A backward pass that fails has given some weights their gradient already. Each weight gets all of it at once, so those
are right, and the parts compute only that of the others. No copy of the gradient is needed, and DDP goes on from the
bucket at which it stopped, so the other ranks only wait.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_llm.compat.lightning import before_backward
from lightning_llm.compat.torch import times_changed
from lightning_llm.core.module.metrics import Sums
from lightning_llm.core.module.step import Stepper
from lightning_llm.modeling.packed.flops import counting
from lightning_llm.runtime.batch_info import info_of
from lightning_llm.runtime.gradients import reaching
from lightning_llm.runtime.out_of_memory import attempt, explaining, no_room, reclaim
from lightning_llm.runtime.strategies import sharding_weights
from lightning_llm.runtime.strategies.base import ShardedStrategy

Split = Callable[[Any], list[Any]]
_UNSPLIT = "in a micro-batch that cannot be split any further"


class Passes:
    """For one fit. `compute` gives a batch's sums, and `split` its parts."""

    def __init__(self, trainer: Trainer, stepper: Stepper, compute: Callable[[Any], Sums], split: Split) -> None:
        self._trainer, self._stepper, self._compute, self._split = trainer, stepper, compute, split
        self._module, self._scaler = trainer.lightning_module, getattr(trainer.precision_plugin, "scaler", None)
        self._sharding = trainer.strategy if isinstance(trainer.strategy, ShardedStrategy) else None
        self._weights = [] if self._sharding else [w for w in self._module.parameters() if w.requires_grad]
        self._hooks = [weight.register_hook(partial(self._note, weight)) for weight in self._weights]
        self._reached: dict[nn.Parameter, int | None] = {}
        self._batch: Any = None
        self._has_failed = False
        self._losses: list[Tensor] = []

    def forward(self, batch: Any) -> Tensor:
        """The loss for `backward`. If memory runs out it is a zero, as Lightning may yet clear the gradients."""
        self._stepper.begin(info := info_of(batch))
        if self._sharding:
            with explaining(self._module, self._sharding.unsplit):
                return self._loss(batch, False) * 0 if info and info.is_trial else self._loss(batch, True)
        self._batch, self._reached = batch, {}
        if self._scaler is not None:
            # Lightning keeps the loss from before its scaling, and with it the graph.
            before_backward(self._trainer, self._losses.append)
        loss = attempt(partial(self._loss, batch, True))
        self._has_failed = loss is None
        return self._stepper.reaching_all(loss[0] if loss else self._zero().requires_grad_())

    def backward(self, loss: Tensor, run: Callable[[], None]) -> None:
        """`run` is the plain backward pass of `loss`."""
        batch, losses, self._batch, self._losses = self._batch, [loss, *self._losses], None, []
        if batch is None:
            run()
            return
        if not self._has_failed and attempt(run):
            return
        for held in losses:
            held.detach_()
        left = [weight for weight in self._weights if not self._is_done(weight)]
        if not left and getattr(self._trainer.strategy.model, "require_backward_grad_sync", False):
            raise no_room(self._module, "at the end of a backward pass, which DDP cannot finish")
        self._stepper.count_split()
        self._again(batch, left, counts=self._has_failed)
        if left:
            reaching(self._zero(), left).backward()

    def try_out(self, batch: Any, batch_idx: int) -> int:
        """Both passes, in as many parts as they need, which it returns. They add to no sum, and DDP sees neither."""
        self._stepper.begin(info_of(batch))
        if self._sharding:
            self._sharding.run_filler(batch, batch_idx)
            return 1
        return self._accumulate(batch, self._weights, counts=False)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _loss(self, batch: Any, counts: bool) -> Tensor:
        with counting() as count:
            sums = self._compute(batch)
        if counts:
            self._stepper.add(sums, count.flops)
        return self._stepper.scaled(sums["loss"])

    def _again(self, batch: Any, weights: list[nn.Parameter], counts: bool, is_last_try: bool = False) -> int:
        """After a failure. What cannot be split gets one more try, with all that could be freed."""
        if not (parts := self._split(batch)) and is_last_try:
            raise no_room(self._module, _UNSPLIT)
        reclaim(self._module.device)
        if not parts and (info := info_of(batch)) is not None:
            # Dropout then draws what it drew at the first try.
            torch.manual_seed(info.micro_batch.seed)
        return sum(self._accumulate(part, weights, counts, not parts) for part in parts or [batch])

    def _accumulate(self, batch: Any, weights: list[nn.Parameter], counts: bool, is_last_try: bool = False) -> int:
        """Add the batch's gradient to `weights`, unseen by DDP. With `counts`, its sums go to the step's."""
        left, is_counted = dict.fromkeys(weights), False

        def run() -> None:
            nonlocal is_counted
            with self._trainer.precision_plugin.train_step_context():
                loss = self._loss(batch, counts) / self._trainer.accumulate_grad_batches
            is_counted = True
            with ExitStack() as hooks:
                for weight in weights:
                    hooks.enter_context(weight.register_hook(partial(_add_gradient, weight, left)))
                if weights and loss.requires_grad:
                    torch.autograd.grad(self._scaler.scale(loss) if self._scaler else loss, weights, allow_unused=True)

        return 1 if attempt(run) else self._again(batch, list(left), counts and not is_counted, is_last_try)

    def _note(self, weight: nn.Parameter, gradient: Tensor | None) -> None:
        """Just before `gradient` is added, which may itself fail."""
        self._reached[weight] = None if gradient is None else _version_of(weight.grad)

    def _is_done(self, weight: nn.Parameter) -> bool:
        return weight in self._reached and self._reached[weight] != _version_of(weight.grad)

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._module.device)


def sums_in_parts(module: LightningModule, batch: Any, compute: Callable[[Any], Sums], split: Split) -> list[Sums]:
    """For an evaluation: the sums of the batch, or of as many parts of it as fit."""
    if (sharding := sharding_weights(module.trainer)) is not None:
        with explaining(module, sharding.unsplit):
            return [compute(batch)]
    if sums := attempt(partial(compute, batch)):
        return [*sums]
    reclaim(module.device)
    if parts := split(batch):
        return [sums for part in parts for sums in sums_in_parts(module, part, compute, split)]
    with explaining(module, _UNSPLIT):
        return [compute(batch)]


def _version_of(gradient: Tensor | None) -> int:
    return -1 if gradient is None else times_changed(gradient)


def _add_gradient(weight: nn.Parameter, left: dict[nn.Parameter, None], gradient: Tensor | None) -> Tensor | None:
    """What it returns takes no memory. `autograd.grad` would otherwise keep a second copy of every gradient."""
    if gradient is None:
        return None
    nothing = gradient.new_zeros(()).expand_as(gradient)
    weight.grad = torch.empty_like(weight).copy_(gradient) if weight.grad is None else weight.grad.add_(gradient)
    del left[weight]
    return nothing
