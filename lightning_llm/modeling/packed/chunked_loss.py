"""One pass of the output head over chunks of positions: log-probabilities, and their gradients with them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_llm.modeling.fake import stands_for_gpu

# Each chunk reads the head's weight twice and updates its gradient once, so small chunks are bound by memory.
_CPU_CHUNK = 256
_GPU_CHUNK = 2048
# Tokens of the vocabulary for each thread. A chunk's logits for this many fill a core's 512 kB of cache.
_TILE = 256
# Sums of exponentials up to this leave the products that follow them far from overflow.
_LARGEST_SUM = 2.0**60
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


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class AdaptedLinear(NamedTuple):
    """A head whose logits have a term of low rank added: `states` [N, rank] times `up` [vocabulary, rank]."""

    weight: Tensor
    bias: Tensor | None
    states: Tensor
    up: Tensor


Head = Linear | AdaptedLinear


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


def chunks(states: Tensor, size: int | None = None, cpu_size: int = _CPU_CHUNK) -> list[slice]:
    """Of about equal length and at most `size`. A short last one would read the whole weight for a few rows."""
    if size is None:
        most = cpu_size if states.is_cpu and not stands_for_gpu() else _GPU_CHUNK
        size = 16 * math.ceil(len(states) / math.ceil(len(states) / most) / 16) if len(states) else most
    return [slice(start, start + size) for start in range(0, len(states), size)]


class ChunkedLoss:
    """Buffers and running sums of one call. Products run in the dtype of `hidden`, all else in float32 or more."""

    cpu_chunk = _CPU_CHUNK

    @torch.no_grad()
    def __init__(
        self,
        hidden: Tensor,
        head: Head,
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
        self.chunks = chunks(hidden, chunk, self.cpu_chunk)
        self.logits = hidden.new_empty(len(hidden[self.chunks[0]]) if self.chunks else 0, len(self.weight))
        self.log_probs = zeros(len(hidden))
        self.correct = hidden.new_zeros((), dtype=torch.long) if count else None
        self.hidden_gradient = zeros(*hidden.shape) if wanted[0] else None
        self.weight_gradient = zeros(*self.weight.shape) if wanted[1] else None
        self.bias_gradient = zeros(len(self.weight)) if wanted[2] else None
        self.low_rank = [part.detach().to(hidden.dtype) for part in head[2:]] if isinstance(head, AdaptedLinear) else []
        wishes = zip(self.low_rank, wanted[3:], strict=False)
        self.low_rank_gradients = [zeros(*part.shape) if is_wanted else None for part, is_wanted in wishes]

    @cached_property
    def scores(self) -> Tensor:
        """The buffer for a chunk's logits in float32 or more."""
        wide = self.log_probs.dtype
        return self.logits if self.logits.dtype == wide else torch.empty_like(self.logits, dtype=wide)

    @cached_property
    def slopes(self) -> Tensor | None:
        """The buffer for a soft cap's derivative."""
        return torch.empty_like(self.scores) if self.transform.cap and self.learns else None

    @property
    def gradients(self) -> list[Tensor | None]:
        """Of the cross-entropy, before `factor`."""
        return [self.hidden_gradient, self.weight_gradient, self.bias_gradient, *self.low_rank_gradients]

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
        self._add_products(rows, errors if self.scores is self.logits else self.logits[: len(errors)].copy_(errors))

    def _add_products(self, rows: slice, errors: Tensor) -> None:
        terms: list[Any] = [(self.hidden, self.weight, self.hidden_gradient, self.weight_gradient)]
        terms += [(*self.low_rank, *self.low_rank_gradients)] if self.low_rank_gradients else []
        for states, weight, states_gradient, weight_gradient in terms:
            if states_gradient is not None:
                states_gradient[rows] = errors @ weight
            if weight_gradient is not None:
                self._add_weight_gradient(weight_gradient, errors, states[rows])

    def _errors(self, rows: slice, log_probs: Tensor, targets: Tensor, picked: Tensor) -> Tensor | None:
        """The loss's gradient at the final logits, of at most 1 in size, in place of `log_probs`."""
        return log_probs.exp_().scatter_(1, targets, picked.expm1()) if self.learns else None

    def score(self, rows: slice) -> Tensor:
        """The model's final logits of a chunk, in the wide buffer."""
        scores = self._product(rows)
        if self.scores is not self.logits:
            scores = self.scores[: len(scores)].copy_(scores)
        scale, cap = self.transform
        if not cap:
            return scores if scale == 1 else scores.mul_(scale)
        scores.mul_(scale / cap).tanh_()
        if self.slopes is not None:
            torch.addcmul(scores.new_ones(()), scores, scores, value=-1, out=self.slopes[: len(scores)])
        return scores.mul_(cap)

    def _product(self, rows: slice) -> Tensor:
        hidden = self.hidden[rows]
        if self.bias is None:
            logits = torch.mm(hidden, self.weight.T, out=self.logits[: len(hidden)])
        else:
            logits = torch.addmm(self.bias, hidden, self.weight.T, out=self.logits[: len(hidden)])
        return logits.addmm_(self.low_rank[0][rows], self.low_rank[1].T) if self.low_rank else logits

    def _add_weight_gradient(self, gradient: Tensor, errors: Tensor, hidden: Tensor) -> None:
        if gradient.dtype == hidden.dtype:
            gradient.addmm_(errors.T, hidden)
        elif self.boost == 1:
            gradient += errors.T @ hidden
        else:
            # Lowering the loss scale cannot cure an overflow here, so bound every sum by half of float16's range.
            norms = hidden.abs().sum(0, dtype=torch.float32).clamp_min_(1e-20) * (self.boost / 2**15)
            gradient.addcmul_(errors.T @ (hidden / norms).to(hidden.dtype), norms)


class TiledLoss(ChunkedLoss):
    """For a CPU. It takes the vocabulary in tiles that stay in the cache, and passes over the logits once.

    They are shifted by the target's logit, which unlike the largest is known beforehand. The division by their sum
    moves to the hidden states, which are far fewer numbers.
    """

    # Only a tile has to stay in the cache, and no second buffer is needed.
    cpu_chunk = 2 * _CPU_CHUNK

    def _add(self, rows: slice, targets: Tensor, weights: Tensor | None) -> None:
        if self.scores is not self.logits or self.transform.cap or self.low_rank:
            return super()._add(rows, targets, weights)
        hidden, size = self.hidden[rows], min(_TILE * torch.get_num_threads(), len(self.weight))
        powers = self.logits[: len(hidden)].view(len(self.weight), len(hidden))
        sums, peaks = self._exponentiate(hidden, targets[:, 0], powers, size)
        picked = powers.gather(0, targets.T)[0]
        # The target's own power is 1 but for rounding, unless its logit is too large to mean anything.
        if not (sums.max() < _LARGEST_SUM and picked.min() > 0.5):
            return super()._add(rows, targets, weights)
        self.log_probs[rows] = (picked / sums).log_()
        if self.correct is not None:
            best = (torch.stack(peaks).argmax(0) * size + torch.arange(size)[:, None]).clamp_max_(len(powers) - 1)
            self.correct += (best.gather(0, powers.gather(0, best).argmax(0, keepdim=True)) == targets.T).sum()
        if self.learns:
            shares = (1 if weights is None else weights.to(sums.dtype)) / sums[:, None]
            self._add_gradients(rows, powers.scatter_(0, targets.T, (picked - sums)[None]), shares, size)
        return None

    def _exponentiate(self, hidden: Tensor, targets: Tensor, powers: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
        """Fills `powers` [vocabulary, rows]. Gives their sums, and each tile's largest if hits are counted."""
        # exp2 takes half the time of exp.
        scale = self.transform.scale / math.log(2)
        hidden, bias = hidden * scale, None if self.bias is None else self.bias * scale
        shift = (hidden * self.weight[targets]).sum(1) + (0 if bias is None else bias[targets])
        sums, peaks = [], []
        for start in range(0, len(powers), size):
            tokens = slice(start, start + size)
            tile = torch.mm(self.weight[tokens], hidden.T, out=powers[tokens]).sub_(shift)
            sums.append((tile if bias is None else tile.add_(bias[tokens, None])).exp2_().sum(0))
            if self.correct is not None:
                peaks.append(tile.amax(0))
        return torch.stack(sums).sum(0), peaks

    def _add_gradients(self, rows: slice, errors: Tensor, shares: Tensor, size: int) -> None:
        """Each position's column of `errors` counts by its row of `shares`."""
        hidden = self.hidden[rows] * shares
        for start in range(0, len(errors), size):
            tile = errors[tokens := slice(start, start + size)]
            if self.hidden_gradient is not None:
                self.hidden_gradient[rows].addmm_(tile.T, self.weight[tokens])
            if self.weight_gradient is not None:
                self.weight_gradient[tokens].addmm_(tile, hidden)
            if self.bias_gradient is not None:
                self.bias_gradient[tokens].addmv_(tile, shares[:, 0])
        if self.hidden_gradient is not None:
            self.hidden_gradient[rows] *= shares


class SoftTargetLoss(ChunkedLoss):
    """For targets that are distributions: labels that are smoothed, blended with a teacher's predictions, or both.

    Beside the log-probabilities it keeps each position's `kl` from the teacher, and its `uniform` cross-entropy.
    """

    def __init__(self, teaching: Teaching | None, smoothing: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.teaching, self.smoothing = teaching, smoothing
        self.kl, self.uniform = torch.zeros_like(self.log_probs), torch.zeros_like(self.log_probs)
        hard, soft = (1 - teaching.weight, teaching.weight * teaching.temperature) if teaching else (1, 0)
        self.hard, self.soft = hard / (hard + soft), soft / (hard + soft)
        self.factor *= hard + soft

    def _errors(self, rows: slice, log_probs: Tensor, targets: Tensor, picked: Tensor) -> Tensor | None:
        if self.smoothing:
            self.uniform[rows] = -log_probs.mean(1)
        errors = self._taught(self.teaching, rows, log_probs) if self.teaching else log_probs.exp_()
        if not self.learns:
            return None
        if self.smoothing:
            errors.sub_(self.hard * self.smoothing / errors.shape[1])
        return errors.scatter_add_(1, targets, torch.full_like(picked, -self.hard * (1 - self.smoothing)))

    def _taught(self, teaching: Teaching, rows: slice, log_probs: Tensor) -> Tensor:
        """Notes the KL, and gives the gradient of the blend but for the labels' part, in place of `log_probs`."""
        taught = teaching.log_probs(rows, log_probs.shape[1]).to(log_probs.dtype)
        tempered = log_probs if teaching.temperature == 1 else (log_probs / teaching.temperature).log_softmax(1)
        common = slice(taught.shape[1])
        wanted = taught.exp()
        self.kl[rows] = taught.sub_(tempered[:, common]).mul_(wanted).sum(1)
        errors = log_probs.exp_()
        if teaching.temperature != 1:
            errors.mul_(self.hard).add_(tempered.exp_(), alpha=self.soft)
        errors[:, common].sub_(wanted, alpha=self.soft)
        return errors
