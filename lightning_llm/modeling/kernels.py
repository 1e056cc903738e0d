"""Variable-length attention kernels for GPUs. One is used only for shapes on which it has matched SDPA."""

import importlib
import inspect
from collections.abc import Iterable, Sequence
from itertools import product

import torch
from torch import Tensor

from lightning_llm.modeling.attention import HeadShape, Kernel, Scoring, attend_by_segment
from lightning_llm.modeling.segments import Segments

HALF_DTYPES = (torch.bfloat16, torch.float16)


def torch_varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """torch's own kernel. Its older versions cannot share keys between heads."""
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    groups, options = query.shape[1] // key.shape[1], {}
    if groups > 1 and "enable_gqa" in inspect.signature(attend).parameters:
        options["enable_gqa"] = True
    elif groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    back = -1 if window is None else window - 1
    reach = (back, 0 if segments.causal else back)
    output: Tensor = attend(query, *_keys_and_bounds(key, value, segments), scale=scale, window_size=reach, **options)
    return output


def flash_varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """The kernel of the flash-attn package."""
    attend = importlib.import_module("flash_attn").flash_attn_varlen_func
    reach = (-1, -1) if window is None else (window - 1, 0 if segments.causal else window - 1)
    output: Tensor = attend(
        query, *_keys_and_bounds(key, value, segments), softmax_scale=scale, causal=segments.causal, window_size=reach
    )
    return output


def _keys_and_bounds(key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor | int, ...]:
    """Both kernels align a segment's queries with its last keys, which is what a branch needs."""
    if segments.shared:
        key, value = key.index_select(0, segments.key_places), value.index_select(0, segments.key_places)
    return key, value, segments.offsets, segments.keys.offsets, max(segments.lengths), max(segments.keys.lengths)


def offered_kernels(device: torch.device) -> Sequence[Kernel]:
    """The kernels worth trying on a device, best first."""
    return (torch_varlen, flash_varlen) if device.type == "cuda" else ()


def trusted_kernels(
    shapes: Iterable[HeadShape],
    offered: Sequence[Kernel],
    device: torch.device,
    branches: bool = False,
    causal: bool = True,
) -> dict[tuple[HeadShape, torch.dtype], Kernel]:
    """The first kernel that is right for each shape, in both dtypes that autocast may choose later."""
    trusted = {}
    segments = Segments([19, 1, 12], device, [0, 7, 5] if branches else (), causal)
    for shape, dtype in product(shapes, HALF_DTYPES):
        for kernel in offered:
            if _matches_sdpa(kernel, shape, dtype, segments):
                trusted[shape, dtype] = kernel
                break
    return trusted


def _matches_sdpa(kernel: Kernel, shape: HeadShape, dtype: torch.dtype, segments: Segments) -> bool:
    """Compare outputs and gradients on random numbers, with a window and a scale that show if ignored."""
    scoring = Scoring(scale=0.7 * shape.width**-0.5, window=3 if shape.windowed else None)
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int, width: int) -> Tensor:
        states = torch.randn(heads, sum(segments.lengths), width, generator=generator)
        return states.to(segments.device, dtype).transpose(0, 1).requires_grad_()

    query, key = draw(shape.heads, shape.width), draw(shape.key_heads, shape.width)
    value, upstream = draw(shape.key_heads, shape.value_width), draw(shape.heads, shape.value_width).detach()

    def with_gradients(output: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(output, (query, key, value), upstream.to(output.dtype))
        return [tensor.float() for tensor in (output, *gradients)]

    expected = with_gradients(attend_by_segment(query.float(), key.float(), value.float(), segments, scoring))
    try:
        found = with_gradients(kernel(query, key, value, segments, scoring.scale, scoring.window))
    except Exception:  # A missing package, another signature, an old GPU and a wide head each raise their own type.
        return False
    return all((ours - right).norm() <= 0.03 * right.norm() for ours, right in zip(found, expected, strict=True))
