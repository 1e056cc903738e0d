"""The output head and cross-entropy in one pass over chunks of positions, with no whole logits tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Each chunk reads the head's weight twice and updates its gradient once, so small chunks are bound by memory.
# On a CPU, at width 256 and 49,152 tokens, 64 rows take about 15% longer than 256, and more rows gain nothing.
CPU_CHUNK = 256
GPU_CHUNK = 2048
# Probabilities near 1 / vocabulary are below float16's normal range, so they enter its products multiplied by this.
_FLOAT16_BOOST = 1024.0


class LogitTransform(NamedTuple):
    """What a model does after its linear head: multiply by `scale`, then bound smoothly by `cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def fused_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    count_correct: bool = False,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Summed cross-entropy of `hidden` [N, width] against `targets` [N], and the argmax hits if asked for."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    chunk = chunk or (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK)
    inputs = (hidden, head.weight, head.bias)
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
    with torch.no_grad(), torch.autocast(device, enabled=False):
        sweep = _Sweep(hidden.to(dtype), head, transform, wanted, min(chunk, len(targets)), count_correct)
        for start in range(0, len(targets), chunk):
            sweep.add(slice(start, start + chunk), targets[start : start + chunk, None])
    if not any(wanted):
        return sweep.total, sweep.correct
    gradients = [sweep.hidden_gradient, sweep.weight_gradient, sweep.bias_gradient]
    return _KnownGradient.apply(sweep.total, gradients, transform.scale / sweep.boost, *inputs), sweep.correct


class _Sweep:
    """Buffers and running sums of one call. Products run in the dtype of `hidden`, all else in float32 or more."""

    def __init__(
        self, hidden: Tensor, head: nn.Linear, transform: LogitTransform, wanted: list[bool], rows: int, count: bool
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return hidden.new_zeros(shape, dtype=wide)

        wide = torch.promote_types(hidden.dtype, torch.float32)
        self.hidden, self.transform, self.learns = hidden, transform, any(wanted)
        self.weight = head.weight.to(hidden.dtype)
        self.bias = None if head.bias is None else head.bias.to(hidden.dtype)
        self.boost = _FLOAT16_BOOST if hidden.dtype == torch.float16 else 1.0
        self.logits = hidden.new_empty(rows, len(self.weight))
        narrow = hidden.dtype != wide
        self.scores = torch.empty_like(self.logits, dtype=wide) if narrow else self.logits
        self.slopes = torch.empty_like(self.scores) if transform.cap and self.learns else None
        self.product = torch.empty_like(self.weight) if narrow and wanted[1] else None
        self.total = zeros()
        self.correct = hidden.new_zeros((), dtype=torch.long) if count else None
        self.hidden_gradient = zeros(*hidden.shape) if wanted[0] else None
        self.weight_gradient = zeros(*self.weight.shape) if wanted[1] else None
        self.bias_gradient = zeros(len(self.weight)) if wanted[2] else None

    def add(self, rows: slice, targets: Tensor) -> None:
        """Add the loss and the gradients of one chunk."""
        scores = self._score(self.hidden[rows])
        if self.correct is not None:
            self.correct += (scores.argmax(1, keepdim=True) == targets).sum()
        torch.log_softmax(scores, 1, out=scores)
        picked = scores.gather(1, targets)
        self.total -= picked.sum()
        if not self.learns:
            return
        errors = scores.exp_().scatter_(1, targets, picked.expm1())
        if self.slopes is not None:
            errors.mul_(self.slopes[: len(errors)])
        if self.boost != 1:
            errors.mul_(self.boost)
        if self.bias_gradient is not None:
            self.bias_gradient += errors.sum(0)
        if self.scores is not self.logits:
            errors = self.logits[: len(errors)].copy_(errors)
        if self.hidden_gradient is not None:
            self.hidden_gradient[rows] = errors @ self.weight
        if self.weight_gradient is not None:
            self._add_weight_gradient(self.weight_gradient, errors, self.hidden[rows])

    def _score(self, hidden: Tensor) -> Tensor:
        """The model's final logits of a chunk, in the wide buffer."""
        scores = self.logits[: len(hidden)]
        if self.bias is None:
            torch.mm(hidden, self.weight.T, out=scores)
        else:
            torch.addmm(self.bias, hidden, self.weight.T, out=scores)
        if self.scores is not self.logits:
            scores = self.scores[: len(hidden)].copy_(scores)
        scale, cap = self.transform
        if not cap:
            return scores if scale == 1 else scores.mul_(scale)
        scores.mul_(scale / cap).tanh_()
        if self.slopes is not None:
            torch.addcmul(scores.new_ones(()), scores, scores, value=-1, out=self.slopes[: len(hidden)])
        return scores.mul_(cap)

    def _add_weight_gradient(self, gradient: Tensor, errors: Tensor, hidden: Tensor) -> None:
        if self.product is None:
            gradient.addmm_(errors.T, hidden)
        elif self.boost == 1:
            gradient += torch.mm(errors.T, hidden, out=self.product)
        else:
            # Lowering the loss scale cannot cure an overflow here, so bound every sum by half of float16's range.
            norms = hidden.abs().sum(0, dtype=torch.float32).clamp_min_(1e-20) * (self.boost / 2**15)
            gradient.addcmul_(torch.mm(errors.T, (hidden / norms).to(hidden.dtype), out=self.product), norms)


class _KnownGradient(torch.autograd.Function):
    """Joins a loss to the graph, given its gradients. The loss scale meets them while they are still float32."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor | None], factor: float, *_: Tensor | None) -> Tensor:
        ctx.gradients, ctx.factor = gradients, factor
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Scaling in place and letting go saves a second copy of the head's gradient at the peak of memory.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("The fused head allows one backward pass. Add the losses first, then call backward.")
        factor = upstream * ctx.factor
        return None, None, None, *(None if gradient is None else gradient.mul_(factor) for gradient in gradients)
