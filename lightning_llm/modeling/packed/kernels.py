"""Variable-length attention kernels for GPUs. One is used only for shapes on which it has matched SDPA."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_llm.compat.torch import efficient_attention, flash_attention, flash_attention_backward
from lightning_llm.modeling.packed.attention import HeadShape, Kernel, Scoring, Unsupported, attend_by_segment
from lightning_llm.modeling.packed.segments import Segments
from lightning_llm.modeling.state import seeded
from lightning_llm.modeling.transfer import has_queue

HALF_DTYPES = (torch.bfloat16, torch.float16)
_BOTTOM_RIGHT_CAUSAL = 2


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """torch's public kernel, from 2.11. Its older versions cannot share keys between heads."""
    _require(scoring.is_plain and not scoring.dropout)
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    shares = query.shape[1] != key.shape[1] and "enable_gqa" in inspect.signature(attend).parameters
    states = (key, _as_wide(value, key)) if shares else _for_each_head(query, key, _as_wide(value, key))
    options = {"scale": scoring.scale, "window_size": _reach(segments, scoring)}
    options |= {"enable_gqa": True} if shares else {}
    return _narrowed(attend(query, *_keys_and_bounds(*states, segments), **options), value)


def flash_attn(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """The kernel of the flash-attn package, which is the one that has a soft cap."""
    _require(scoring.sinks is None)
    attend = importlib.import_module("flash_attn").flash_attn_varlen_func
    options = {"softmax_scale": scoring.scale, "causal": segments.causal, "window_size": _reach(segments, scoring)}
    options |= {"dropout_p": scoring.dropout} | ({"softcap": scoring.softcap} if scoring.softcap else {})
    return _narrowed(attend(query, *_keys_and_bounds(key, _as_wide(value, key), segments), **options), value)


def torch_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """The operation behind `torch_varlen`. Older versions of torch have it too, and it can take dropout and sinks."""
    _require(not scoring.softcap)
    keys, values, *bounds = _keys_and_bounds(key, _as_wide(value, key), segments)
    left, right = _reach(segments, scoring)
    options = {"scale": scoring.scale, "window_size_left": left, "window_size_right": right}
    arguments = *bounds, scoring.dropout, segments.causal
    return _narrowed(_Flash.apply(query, keys, values, scoring.sinks, arguments, options), value)


def torch_efficient(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """SDPA's memory-efficient kernel. It is slower, but takes heads wider than 256, and GPUs before Ampere."""
    _require(scoring.is_plain and scoring.window is None and not scoring.dropout)
    keys, values, *bounds = _keys_and_bounds(*_for_each_head(query, key, value), segments)
    mask = _BOTTOM_RIGHT_CAUSAL if segments.causal else 0
    output: Tensor = efficient_attention(
        query[None], keys[None], values[None], None, *bounds, 0.0, mask, True, scale=scoring.scale
    )[0]
    return output.squeeze(0)


class _Flash(torch.autograd.Function):
    """Flash attention with sinks. A sink adds to the softmax's denominator, which changes output and log-sum-exp.

    The backward kernel forms its weights from those two, and is therefore right for the sinks as it is.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, arguments: Any, options: Any
    ) -> Any:
        output, lse, *state, _ = flash_attention(query, key, value, *arguments, False, **options)
        if sinks is not None:
            output.mul_((lse - sinks[:, None]).sigmoid().T[:, :, None])
            lse = torch.logaddexp(lse, sinks[:, None].float())
        ctx.arguments, ctx.options = (*arguments, *state), options
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, lse, sinks = ctx.saved_tensors
        gradients = flash_attention_backward(upstream.contiguous(), *states, output, lse, *ctx.arguments, **ctx.options)
        if not ctx.needs_input_grad[3]:
            return *gradients, None, None, None
        expected = (upstream.float() * output).sum(2).T
        return *gradients, -((sinks[:, None] - lse).exp() * expected).sum(1), None, None


def _require(is_served: bool) -> None:
    if not is_served:
        raise Unsupported("the kernel lacks an option")


def _reach(segments: Segments, scoring: Scoring) -> tuple[int, int]:
    """How far back and ahead a query sees. For (-1, -1) torch would take cuDNN, which plans anew for each shape."""
    if segments.causal:
        return -1 if scoring.window is None else scoring.window - 1, 0
    reach = max(segments.lengths) if scoring.window is None else scoring.window - 1
    return reach, reach


def _as_wide(value: Tensor, key: Tensor) -> Tensor:
    """Flash attention wants values as wide as keys, and those of latent attention are narrower."""
    missing = key.shape[2] - value.shape[2]
    return functional.pad(value, (0, missing)) if missing > 0 else value


def _narrowed(output: Tensor, value: Tensor) -> Tensor:
    return output[:, :, : value.shape[2]].contiguous() if output.shape[2] > value.shape[2] else output


def _for_each_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    groups = query.shape[1] // key.shape[1]
    return (key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)) if groups > 1 else (key, value)


def _keys_and_bounds(key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
    """The kernels align a segment's queries with its last keys, which is what a branch needs."""
    if segments.shared:
        key, value = key.index_select(0, segments.key_places), value.index_select(0, segments.key_places)
    return key, value, segments.offsets, segments.keys.offsets, max(segments.lengths), max(segments.keys.lengths)


def offered_kernels(device: torch.device) -> Sequence[Kernel]:
    """The kernels worth trying on a device, best first."""
    return (torch_varlen, flash_attn, torch_flash, torch_efficient) if has_queue(device) else ()


def trusted_kernels(
    shapes: Iterable[HeadShape],
    offered: Sequence[Kernel],
    device: torch.device,
    branches: bool = False,
    causal: bool = True,
) -> dict[tuple[HeadShape, torch.dtype], Kernel]:
    """The first kernel that is right for each shape, with dropout too, in both dtypes that autocast may choose."""
    trusted: dict[tuple[HeadShape, torch.dtype], Kernel] = {}
    # A kernel works in tiles of up to 128 tokens, and torch may choose another above that length.
    segments = Segments([150, 1, 12], device, [0, 7, 5] if branches else (), causal)
    for shape, dtype in product(set(shapes), HALF_DTYPES):
        right = (kernel for kernel in offered if _holds(_matches_sdpa, kernel, shape, dtype, segments))
        for kernel in right:
            trusted.setdefault((shape, dtype), kernel)
            if _holds(_drops_weights, kernel, shape, dtype, segments):
                trusted[shape._replace(drops=True), dtype] = kernel
                break
    return trusted


def _holds(
    check: Callable[..., bool], kernel: Kernel, shape: HeadShape, dtype: torch.dtype, segments: Segments
) -> bool:
    """Run a check on random numbers, with settings that show if they are ignored."""

    def draw(heads: int, width: int) -> Tensor:
        states = torch.randn(heads, sum(segments.lengths), width)
        return states.to(segments.device, dtype).transpose(0, 1).requires_grad_()

    sinks = torch.linspace(0, 3, shape.heads, device=segments.device, requires_grad=True) if shape.has_sinks else None
    scoring = Scoring(0.7 * shape.width**-0.5, shape.window and 3, 0.0, 0.5 if shape.capped else None, sinks)
    with seeded(0, segments.device):
        states = [draw(shape.heads, shape.width), draw(shape.key_heads, shape.width)]
        states.append(draw(shape.key_heads, shape.value_width))
        try:
            return check(kernel, states, draw(shape.heads, shape.value_width).detach(), segments, scoring)
        except Exception:  # A missing package, another signature, an old GPU and a wide head each raise their own type.
            return False


def _matches_sdpa(kernel: Kernel, states: list[Tensor], upstream: Tensor, segments: Segments, scoring: Scoring) -> bool:
    """Whether a kernel matches SDPA in its output and its gradients."""

    def with_gradients(attend: Kernel, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        output, sinks = attend(query, key, value, segments, scoring), [] if scoring.sinks is None else [scoring.sinks]
        return [each.float() for each in (output, *torch.autograd.grad(output, states + sinks, upstream.to(output)))]

    found, expected = with_gradients(kernel, *states), with_gradients(attend_by_segment, *(s.float() for s in states))
    return all((ours - right).norm() <= 0.03 * right.norm() for ours, right in zip(found, expected, strict=True))


def _drops_weights(
    kernel: Kernel, states: list[Tensor], upstream: Tensor, segments: Segments, scoring: Scoring
) -> bool:
    """Dropout must change the output but not its mean, and the backward pass must drop the same weights."""
    query, key, value = states
    ones, dropping = torch.ones_like(value), scoring._replace(dropout=0.25)
    whole, dropped = (kernel(query, key, ones, segments, each).float() for each in (scoring, dropping))
    # The output is linear in the values, so its squared norm is also their product with this gradient.
    output = kernel(query, key, value, segments, dropping)
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    ratios = torch.stack(
        [dropped.sum() / whole.sum(), (gradient.float() * value).sum() / output.float().square().sum()]
    )
    return bool((dropped - whole).abs().max() > 0.1 and (ratios - 1).abs().max() < 0.08)
