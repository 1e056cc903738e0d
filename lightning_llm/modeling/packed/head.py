"""The output head and cross-entropy in one pass over chunks of positions, with no whole logits tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_llm.compat.peft import active_part, is_plain_lora, lora_factors, rows_of, trains_rows, with_trained_rows
from lightning_llm.modeling.fake import stands_for_gpu
from lightning_llm.modeling.packed import chunked_loss
from lightning_llm.modeling.packed.attention import Unsupported
from lightning_llm.modeling.packed.chunked_loss import (
    AdaptedLinear,
    ChunkedLoss,
    Head,
    Linear,
    LogitTransform,
    SoftTargetLoss,
    Teaching,
)
from lightning_llm.modeling.packed.chunked_loss_compiled import CompiledLoss, kernel_for
from lightning_llm.modeling.packed.outputs import Loss
from lightning_llm.modeling.packed.reverse_kl import ReverseKL
from lightning_llm.modeling.precision import product_dtype
from lightning_llm.modeling.transfer import send


def as_linear(head: Any, hidden: Tensor, dropout: bool = False) -> Head:
    """What the head makes of `hidden` [N, width] just now: a linear layer, with any LoRA or trained rows of its own."""
    layer = active_part(head)
    plain = layer.base_layer if trains_rows(layer) or is_plain_lora(layer) else layer
    # Another kind of adapter starts at zero, so only its type gives it away.
    if type(plain).forward is not nn.Linear.forward:
        raise Unsupported(f"{type(plain).__name__} is not a plain linear layer")
    if is_plain_lora(layer):
        states, up, bias = lora_factors(layer, hidden, dropout)
        return AdaptedLinear(plain.weight, bias, states, up)
    return _with_rows(layer, hidden) if trains_rows(layer) else Linear(plain.weight, plain.bias)


def _with_rows(layer: Any, hidden: Tensor) -> Head:
    """A few rows are a term of low rank, which saves a copy of the head and a gradient of its size."""
    weight, bias = layer.base_layer.weight, layer.base_layer.bias
    rows, values = rows_of(layer, layer.active_adapters)
    if not 0 < len(rows) <= weight.shape[1] // 2:
        return Linear(with_trained_rows(layer, layer.active_adapters, send), bias)
    places = send(torch.tensor(rows), weight.device)
    changes = torch.cat(values) - weight.index_select(0, places)
    up = weight.new_zeros(len(weight), len(rows)).scatter_(0, places[None], 1.0)
    return AdaptedLinear(weight, bias, functional.linear(hidden.to(changes.dtype), changes), up)


def fused_cross_entropy(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    transform: LogitTransform,
    count_correct: bool = False,
    chunk: int | None = None,
    weights: Tensor | None = None,
    smoothing: float = 0.0,
    teaching: Teaching | None = None,
) -> Loss:
    """Summed cross-entropy of `hidden` [N, width] against `targets` [N], and the argmax hits if asked for.

    `weights` [N] multiply each target's term. Smoothed labels and the forward KL from a teacher take the same pass.
    """
    inputs = _inputs(hidden, head)
    begin = partial(SoftTargetLoss, teaching, smoothing) if teaching or smoothing else _fastest
    chunked = begin(_narrowed(hidden, head), head, transform, _wanted(inputs), chunk, count_correct)
    # The weights' size meets the gradients only when those are float32.
    size = 1.0 if weights is None else _largest(weights)
    log_probs = chunked.run(targets, None if weights is None else weights / size)
    if isinstance(chunked, SoftTargetLoss):
        terms = smoothing * chunked.uniform - (1 - smoothing) * log_probs
        nll, kl = _sum(terms, weights), _sum(chunked.kl, weights)
        total, terms = (teaching.blend(nll, kl), teaching.blend(terms, chunked.kl)) if teaching else (nll, terms)
    else:
        total, nll, kl = _sum(terms := -log_probs, weights), None, None
    if chunked.learns:
        total = _KnownGradient.apply(total, chunked.gradients, chunked.factor * size, *inputs)
    return Loss(total, len(targets), None, chunked.correct, nll, kl, _weighted(terms, weights))


def fused_log_probs(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    transform: LogitTransform,
    chunk: int | None = None,
    slopes: Tensor | None = None,
    teaching: Teaching | None = None,
) -> Tensor:
    """The log-probability of each of `targets` [N] given `hidden` [N, width], in float32 or more.

    `slopes` [N] promises that the loss's gradient at the result is a multiple of them, which saves the second pass.
    With `teaching` the result is minus the reverse KL from the teacher instead.
    """
    inputs = _inputs(hidden, head)
    begin = partial(partial(ReverseKL, teaching) if teaching else _fastest, head=head, transform=transform, chunk=chunk)
    narrowed, wanted = _narrowed(hidden, head), _wanted(inputs)
    if slopes is None or not any(wanted):
        log_probs: Tensor = _LogProbs.apply(begin, narrowed, wanted, targets, *inputs)
        return log_probs
    chunked, slopes = begin(narrowed, wanted=wanted), slopes / _largest(slopes)
    log_probs = chunked.run(targets, slopes)
    # A zero with the gradient of the weighted sum. Whatever multiple of `slopes` reaches the result scales it.
    carrier: Tensor = _KnownGradient.apply(log_probs.new_zeros(()), chunked.gradients, -chunked.factor, *inputs)
    return log_probs + carrier * (slopes / slopes.square().sum().clamp_min(1))


def soft_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    teaching: Teaching | None,
    count_correct: bool,
    weights: Tensor | None,
    smoothing: float,
) -> Loss:
    """The same loss for a model whose own head has made its `logits` [N, vocabulary]."""
    terms = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    total = nll = _sum(terms, weights)
    kl = logits.new_zeros(())
    if teaching:
        tempered = (logits / teaching.temperature).log_softmax(1)
        parts = [terms[:0]]
        for rows in chunked_loss.chunks(logits):
            taught = teaching.log_probs(rows, logits.shape[1])
            gaps = functional.kl_div(tempered[rows, : taught.shape[1]], taught, reduction="none", log_target=True)
            parts.append(gaps.sum(1))
        kl = _sum(divergences := torch.cat(parts), weights)
        total, terms = teaching.blend(nll, kl), teaching.blend(terms, divergences)
    correct = (logits.argmax(1) == targets).sum() if count_correct else None
    return Loss(total, len(targets), None, correct, nll.detach(), kl.detach(), _weighted(terms.detach(), weights))


def chunked_logits(
    hidden: Tensor, head: Head, transform: LogitTransform, chunk: int | None = None
) -> Callable[[slice], Tensor]:
    """A function from a chunk of the rows of `hidden` to their logits, in one buffer and without a gradient."""
    chunked = ChunkedLoss(_narrowed(hidden, head), head, transform, [False] * 3, chunk)

    def logits(rows: slice) -> Tensor:
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            return chunked.score(rows)

    return logits


def _fastest(hidden: Tensor, *arguments: Any, **options: Any) -> ChunkedLoss:
    if hidden.is_cpu and not stands_for_gpu():
        return chunked_loss.TiledLoss(hidden, *arguments, **options)
    is_compiled = (hidden.is_cuda or stands_for_gpu()) and hidden.itemsize == 2 and kernel_for(hidden.device)
    return (CompiledLoss if is_compiled else ChunkedLoss)(hidden, *arguments, **options)


def _largest(weights: Tensor) -> Tensor:
    return torch.cat([weights.abs(), weights.new_full((1,), 1e-30)]).max()


def _sum(terms: Tensor, weights: Tensor | None) -> Tensor:
    return _weighted(terms, weights).sum()


def _weighted(terms: Tensor, weights: Tensor | None) -> Tensor:
    return terms if weights is None else terms * weights


def _narrowed(hidden: Tensor, head: Head) -> Tensor:
    return hidden.detach().to(product_dtype(hidden.device, head.weight.dtype))


def _inputs(hidden: Tensor, head: Head) -> tuple[Tensor | None, ...]:
    """In the order of a pass's `gradients`."""
    return hidden, head.weight, head.bias, *(head[2:] if isinstance(head, AdaptedLinear) else ())


def _wanted(inputs: tuple[Tensor | None, ...]) -> list[bool]:
    return [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]


class _LogProbs(torch.autograd.Function):
    """The head's own gradient depends on each token's weight in the loss, so it takes a second pass.

    The gradient of the hidden states does not, so a frozen head needs only the first.
    """

    @staticmethod
    def forward(
        ctx: Any, begin: Callable[..., ChunkedLoss], hidden: Tensor, wanted: list[bool], targets: Tensor, *_: Any
    ) -> Tensor:
        ctx.begin, ctx.wanted, ctx.runs_again = begin, wanted, any(wanted[1:])
        chunked = begin(hidden, wanted=[False] * 3 if ctx.runs_again else wanted)
        ctx.factor = chunked.factor
        ctx.save_for_backward(targets, chunked.hidden if ctx.runs_again else chunked.hidden_gradient)
        return chunked.run(targets)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        targets, saved = ctx.saved_tensors
        if not ctx.runs_again:
            return None, None, None, None, saved * (upstream[:, None] * -ctx.factor), None, None
        # The size of the weights, and with it the loss scale, meets the gradients only when they are float32.
        size = _largest(upstream)
        chunked = ctx.begin(saved, wanted=ctx.wanted)
        chunked.run(targets, upstream / size)
        return None, None, None, None, *(None if g is None else g.mul_(size * -ctx.factor) for g in chunked.gradients)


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
