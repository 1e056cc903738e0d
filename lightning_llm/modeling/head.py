"""The output head and cross-entropy in one pass over chunks of positions, with no whole logits tensor."""

from collections.abc import Callable
from functools import partial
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

    def at(self, temperature: float) -> "LogitTransform":
        """The same, and then divided by `temperature`."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


class Teaching(NamedTuple):
    """A teacher's say in the loss. `logits` gives those of a chunk of the positions, and may reuse its buffer."""

    logits: Callable[[slice], Tensor]
    weight: float
    temperature: float

    def log_probs(self, rows: slice, width: int) -> Tensor:
        """At the temperature. A teacher's rows beyond the student's `width` are padding, and get no share."""
        scores = self.logits(rows)[:, :width]
        return (scores if self.temperature == 1 else scores / self.temperature).log_softmax(1)

    def blend(self, nll: Tensor, kl: Tensor) -> Tensor:
        """The square keeps the size of the divergence's gradient as the temperature rises."""
        return (1 - self.weight) * nll + self.weight * self.temperature**2 * kl


class Distilled(NamedTuple):
    """Sums over the targets. Only `total` has a gradient."""

    total: Tensor
    nll: Tensor
    kl: Tensor
    correct: Tensor | None


def fused_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    count_correct: bool = False,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Summed cross-entropy of `hidden` [N, width] against `targets` [N], and the argmax hits if asked for."""
    inputs = (hidden, head.weight, head.bias)
    wanted = _wanted(inputs)
    sweep = _Sweep(hidden.detach().to(_product_dtype(hidden, head)), head, transform, wanted, chunk, count_correct)
    total = -sweep.run(targets).sum()
    if any(wanted):
        total = _KnownGradient.apply(total, sweep.gradients, sweep.factor, *inputs)
    return total, sweep.correct


def fused_log_probs(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    chunk: int | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    """The log-probability of each of `targets` [N] given `hidden` [N, width], in float32 or more.

    `slopes` [N] promises that the loss's gradient at the result is a multiple of them, which saves the second sweep.
    """
    inputs = (hidden, head.weight, head.bias)
    begin = partial(_Sweep, head=head, transform=transform, chunk=chunk)
    dtype, wanted = _product_dtype(hidden, head), _wanted(inputs)
    if slopes is None or not any(wanted):
        log_probs: Tensor = _LogProbs.apply(begin, dtype, wanted, targets, *inputs)
        return log_probs
    sweep, slopes = begin(hidden.detach().to(dtype), wanted=wanted), slopes / _largest(slopes)
    log_probs = sweep.run(targets, slopes)
    # A zero with the gradient of the weighted sum. Whatever multiple of `slopes` reaches the result scales it.
    carrier: Tensor = _KnownGradient.apply(log_probs.new_zeros(()), sweep.gradients, -sweep.factor, *inputs)
    return log_probs + carrier * (slopes / slopes.square().sum().clamp_min(1))


def fused_distillation(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    teaching: Teaching,
    count_correct: bool = False,
    chunk: int | None = None,
) -> Distilled:
    """Cross-entropy blended with the forward KL from a teacher, in the same single pass."""
    inputs = (hidden, head.weight, head.bias)
    wanted = _wanted(inputs)
    narrowed = hidden.detach().to(_product_dtype(hidden, head))
    sweep = _TaughtSweep(teaching, narrowed, head, transform, wanted, chunk, count_correct)
    nll = -sweep.run(targets).sum()
    total = teaching.blend(nll, sweep.kl)
    if any(wanted):
        total = _KnownGradient.apply(total, sweep.gradients, sweep.factor, *inputs)
    return Distilled(total, nll, sweep.kl, sweep.correct)


def chunked_logits(
    hidden: Tensor, head: nn.Linear, transform: LogitTransform, chunk: int | None = None
) -> Callable[[slice], Tensor]:
    """A function from a chunk of the rows of `hidden` to their logits, in one buffer and without a gradient."""
    sweep = _Sweep(hidden.detach().to(_product_dtype(hidden, head)), head, transform, [False] * 3, chunk)

    def logits(rows: slice) -> Tensor:
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            return sweep.score(rows)

    return logits


def chunks(states: Tensor, size: int | None = None) -> list[slice]:
    size = size or (CPU_CHUNK if states.is_cpu else GPU_CHUNK)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _largest(weights: Tensor) -> Tensor:
    return torch.cat([weights.abs(), weights.new_full((1,), 1e-30)]).max()


def _product_dtype(hidden: Tensor, head: nn.Linear) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype


def _wanted(inputs: tuple[Tensor | None, ...]) -> list[bool]:
    return [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]


class _Sweep:
    """Buffers and running sums of one call. Products run in the dtype of `hidden`, all else in float32 or more."""

    @torch.no_grad()
    def __init__(
        self,
        hidden: Tensor,
        head: nn.Linear,
        transform: LogitTransform,
        wanted: list[bool],
        chunk: int | None,
        count: bool = False,
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return hidden.new_zeros(shape, dtype=wide)

        wide = torch.promote_types(hidden.dtype, torch.float32)
        self.hidden, self.transform, self.learns = hidden, transform, any(wanted)
        self.weight = head.weight.detach().to(hidden.dtype)
        self.bias = None if head.bias is None else head.bias.detach().to(hidden.dtype)
        self.boost = _FLOAT16_BOOST if hidden.dtype == torch.float16 else 1.0
        self.factor = transform.scale / self.boost
        self.chunks = chunks(hidden, chunk)
        self.logits = hidden.new_empty(len(hidden[self.chunks[0]]) if self.chunks else 0, len(self.weight))
        narrow = hidden.dtype != wide
        self.scores = torch.empty_like(self.logits, dtype=wide) if narrow else self.logits
        self.slopes = torch.empty_like(self.scores) if transform.cap and self.learns else None
        self.product = torch.empty_like(self.weight) if narrow and wanted[1] else None
        self.log_probs = zeros(len(hidden))
        self.correct = hidden.new_zeros((), dtype=torch.long) if count else None
        self.hidden_gradient = zeros(*hidden.shape) if wanted[0] else None
        self.weight_gradient = zeros(*self.weight.shape) if wanted[1] else None
        self.bias_gradient = zeros(len(self.weight)) if wanted[2] else None

    @property
    def gradients(self) -> list[Tensor | None]:
        """Of the cross-entropy, before `factor`."""
        return [self.hidden_gradient, self.weight_gradient, self.bias_gradient]

    def run(self, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """The targets' log-probabilities. In the gradients each counts by its weight, of at most 1 in size."""
        with torch.no_grad(), torch.autocast(targets.device.type, enabled=False):
            for rows in self.chunks:
                self._add(rows, targets[rows, None], None if weights is None else weights[rows, None])
        return self.log_probs

    def _add(self, rows: slice, targets: Tensor, weights: Tensor | None) -> None:
        scores = self.score(rows)
        if self.correct is not None:
            self.correct += (scores.argmax(1, keepdim=True) == targets).sum()
        torch.log_softmax(scores, 1, out=scores)
        picked = scores.gather(1, targets)
        self.log_probs[rows] = picked[:, 0]
        if (errors := self._errors(rows, scores, targets, picked)) is None:
            return
        if self.slopes is not None:
            errors.mul_(self.slopes[: len(errors)])
        if weights is not None or self.boost != 1:
            errors.mul_(self.boost if weights is None else weights * self.boost)
        if self.bias_gradient is not None:
            self.bias_gradient += errors.sum(0)
        if self.scores is not self.logits:
            errors = self.logits[: len(errors)].copy_(errors)
        if self.hidden_gradient is not None:
            self.hidden_gradient[rows] = errors @ self.weight
        if self.weight_gradient is not None:
            self._add_weight_gradient(self.weight_gradient, errors, self.hidden[rows])

    def _errors(self, rows: slice, log_probs: Tensor, targets: Tensor, picked: Tensor) -> Tensor | None:
        """The loss's gradient at the final logits, of at most 1 in size, in place of `log_probs`."""
        return log_probs.exp_().scatter_(1, targets, picked.expm1()) if self.learns else None

    def score(self, rows: slice) -> Tensor:
        """The model's final logits of a chunk, in the wide buffer."""
        hidden = self.hidden[rows]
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


class _TaughtSweep(_Sweep):
    def __init__(self, teaching: Teaching, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.teaching, self.kl = teaching, self.log_probs.new_zeros(())
        hard, soft = 1 - teaching.weight, teaching.weight * teaching.temperature
        self.hard, self.soft = hard / (hard + soft), soft / (hard + soft)
        self.factor *= hard + soft

    def _errors(self, rows: slice, log_probs: Tensor, targets: Tensor, picked: Tensor) -> Tensor | None:
        temperature = self.teaching.temperature
        taught = self.teaching.log_probs(rows, log_probs.shape[1]).to(log_probs.dtype)
        tempered = log_probs if temperature == 1 else (log_probs / temperature).log_softmax(1)
        common = slice(taught.shape[1])
        wanted = taught.exp()
        self.kl += taught.sub_(tempered[:, common]).mul_(wanted).sum()
        if not self.learns:
            return None
        errors = log_probs.exp_()
        if temperature != 1:
            errors.mul_(self.hard).add_(tempered.exp_(), alpha=self.soft)
        errors[:, common].sub_(wanted, alpha=self.soft)
        return errors.scatter_add_(1, targets, torch.full_like(picked, -self.hard))


class _LogProbs(torch.autograd.Function):
    """The head's own gradient depends on each token's weight in the loss, so it takes a second sweep.

    The gradient of the hidden states does not, so a frozen head needs only the first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        begin: Callable[..., _Sweep],
        dtype: torch.dtype,
        wanted: list[bool],
        targets: Tensor,
        hidden: Tensor,
        *_: Tensor | None,
    ) -> Tensor:
        ctx.begin, ctx.wanted, ctx.sweeps_again = begin, wanted, any(wanted[1:])
        sweep = begin(hidden.to(dtype), wanted=[False] * 3 if ctx.sweeps_again else wanted)
        ctx.factor = sweep.factor
        ctx.save_for_backward(targets, sweep.hidden if ctx.sweeps_again else sweep.hidden_gradient)
        return sweep.run(targets)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        targets, saved = ctx.saved_tensors
        if not ctx.sweeps_again:
            return None, None, None, None, saved * (upstream[:, None] * -ctx.factor), None, None
        # The size of the weights, and with it the loss scale, meets the gradients only when they are float32.
        size = _largest(upstream)
        sweep = ctx.begin(saved, wanted=ctx.wanted)
        sweep.run(targets, upstream / size)
        return None, None, None, None, *(None if g is None else g.mul_(size * -ctx.factor) for g in sweep.gradients)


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
