"""Attention over each sequence of a packed row, as a transformers attention implementation.

A model asks transformers for one mask for each kind of layer, and hands it to that layer's attention function.
Ours is a `PackedMask`: a description and no tensor. So every layer gets the window that its own mask would have,
and a model that computes with its mask fails the probe instead of training wrongly.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_llm.compat.torch import untracked_view
from lightning_llm.modeling.fake import stands_for_gpu
from lightning_llm.modeling.packed.mixers import Mixing
from lightning_llm.modeling.packed.segments import Segments
from lightning_llm.modeling.precision import product_dtype

IMPLEMENTATION = "lightning_llm_packed"

# Queries under a sliding window go in blocks of at least this many, so that a tiny window is not a long loop.
_SMALLEST_BLOCK = 256
_HARMLESS_TENSORS = ("position_ids", "cache_position")

# Query, key and value [T, heads, width].
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, "Scoring"], Tensor]


class Unsupported(Exception):
    """The model asks for something that the fast path does not compute."""


class HeadShape(NamedTuple):
    """All that decides whether a kernel can serve a layer, apart from the dtype."""

    heads: int
    key_heads: int
    width: int
    value_width: int
    window: int | None
    capped: bool
    has_sinks: bool
    drops: bool


@dataclass(eq=False)
class PackedMask:
    """Stands where a model expects its attention mask. `seen` collects each layer's shape for the probe."""

    segments: Segments
    kernels: Mapping[tuple[HeadShape, torch.dtype], Kernel] = field(default_factory=dict)
    mixing: Mixing | None = None
    window: int | None = None
    seen: list[HeadShape] = field(default_factory=list)
    kernel: Kernel | None = None
    """Serves every layer in place of `kernels`, as one that keeps a cache does."""


class Scoring(NamedTuple):
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether SDPA can compute this scoring."""
        return not self.softcap and self.sinks is None


current_mask: ContextVar[PackedMask] = ContextVar("current_mask")


def describe_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> PackedMask:
    """Recognise the whole, sliding or chunked mask that a model asks for."""

    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key])))

    mask = current_mask.get()
    if use_vmap or sees(0, 1) == mask.segments.causal:
        kinds = "causal, sliding or chunked" if mask.segments.causal else "bidirectional"
        raise Unsupported(f"its attention mask is not {kinds}")
    if local_size is None:
        return mask
    if not mask.segments.causal:
        if sees(0, local_size + 1) or not (sees(0, local_size) and sees(local_size, 0)):
            raise Unsupported("its local attention is no window around each token")
        return replace(mask, window=local_size + 1)
    if sees(local_size, local_size - 1):
        return replace(mask, window=local_size)
    if mask.segments.shared:
        raise Unsupported("its attention is chunked")
    return replace(mask, segments=mask.segments.chunked(local_size))


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, T, width] and returns [1, T, heads, width], as transformers' own functions do."""
    mask = attention_mask
    if not isinstance(mask, PackedMask):
        raise Unsupported("it builds its own attention mask")
    for name, extra in extras.items():
        if isinstance(extra, Tensor) and name not in _HARMLESS_TENSORS:
            raise Unsupported(f"its attention takes {name}")
    dtype = product_dtype(query.device, value.dtype)
    # squeeze, unlike indexing, has a backward pass without a copy.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    sizes = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
    shape = HeadShape(*sizes, mask.window, bool(softcap), s_aux is not None, bool(dropout))
    scoring = Scoring(shape.width**-0.5 if scaling is None else scaling, mask.window, dropout, softcap, s_aux)
    mask.seen.append(shape)
    if stands_for_gpu():
        # Its kernels drop weights without storing any, where the host's would keep every score.
        scoring = scoring._replace(dropout=0.0)
    if kernel := mask.kernel or mask.kernels.get((shape, dtype)):
        output = kernel(query, key, value, mask.segments, scoring)
    else:
        output = attend_by_segment(query, key, value, mask.segments, scoring)
    # torch.compile guards on the shape behind an ordinary view, and that shape follows the lengths.
    return untracked_view(output, (1, *output.shape)), None


def attend_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """Attention on any device, from and to [T, heads, width], with one call for each run of equal lengths."""
    if segments.shared:
        return _attend_with_branches(query, key, value, segments, scoring)
    sizes = [count * length for count, length in segments.runs]
    # The backward pass of one split is one concatenation, while every slice would fill a whole row with zeros.
    parts = [states.split(sizes) if len(sizes) > 1 else (states,) for states in (query, key, value)]
    attend = _attend_in_blocks if segments.causal else _attend_both_ways
    outputs = []
    for run, *part in zip(segments.runs, *parts, strict=True):
        queries, keys, values = (states.unflatten(0, run).transpose(1, 2) for states in part)
        outputs.append(attend(queries, keys, values, scoring).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def _attend_with_branches(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    query_places, key_places, back, lots = segments.by_shape
    queries = query.index_select(0, query_places).split([count * own for count, own, _ in lots])
    sizes = [count * seen for count, _, seen in lots]
    keys, values = (states.index_select(0, key_places).split(sizes) for states in (key, value))
    outputs = []
    for (count, own, seen), *parts in zip(lots, queries, keys, values, strict=True):
        own_query, own_key, own_value = (states.unflatten(0, (count, -1)).transpose(1, 2) for states in parts)
        attend = _attend if seen > own else _attend_in_blocks
        outputs.append(attend(own_query, own_key, own_value, scoring).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, back)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Under a window, a block of queries needs only its own keys and the block before, so the cost is linear."""
    block = max(scoring.window or query.shape[2], _SMALLEST_BLOCK)
    if query.shape[2] <= block:
        return _attend(query, key, value, scoring)
    keys, values = key.split(block, 2), value.split(block, 2)
    outputs = []
    for index, queries in enumerate(query.split(block, 2)):
        near = slice(max(index - 1, 0), index + 1)
        outputs.append(_attend(queries, torch.cat(keys[near], 2), torch.cat(values[near], 2), scoring))
    return torch.cat(outputs, 2)


def _attend_both_ways(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Bidirectional attention. Under a window, a block of queries needs only its own keys and those next to them."""
    if not scoring.is_plain or query.shape[1] != key.shape[1]:
        raise Unsupported("its bidirectional attention has a soft cap, sinks or shared keys")
    attend = partial(functional.scaled_dot_product_attention, dropout_p=scoring.dropout, scale=scoring.scale)
    length = query.shape[2]
    if scoring.window is None or scoring.window >= length:
        return attend(query, key, value)
    reach, places = scoring.window - 1, torch.arange(length, device=query.device)
    block = max(2 * reach, _SMALLEST_BLOCK // 2)
    outputs = []
    for start, queries in zip(range(0, length, block), query.split(block, 2), strict=True):
        near = slice(max(start - reach, 0), start + block + reach)
        visible = (places[start : start + block, None] - places[near]).abs() <= reach
        outputs.append(attend(queries, key[:, :, near], value[:, :, near], visible))
    return torch.cat(outputs, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Causal attention on [batch, heads, length, width], where the queries belong to the last keys."""
    if not scoring.is_plain:
        return _attend_by_hand(query, key, value, scoring)
    is_square = query.shape[2] == key.shape[2] <= (scoring.window or key.shape[2])
    visible = None if is_square else _visible(query, key, scoring.window)
    groups = query.shape[1] // key.shape[1]
    # On a GPU only the half-precision, unmasked kernel shares keys; the rest would store the whole score matrix.
    shares_keys = query.is_cpu or (visible is None and query.itemsize == 2 and key.shape[3] == value.shape[3] <= 256)
    if groups > 1 and not shares_keys:
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    return functional.scaled_dot_product_attention(
        query, key, value, visible, scoring.dropout, visible is None, scale=scoring.scale, enable_gqa=groups > 1
    )


def _visible(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    return visible if window is None else visible.triu_(keys - queries - window + 1)


def _attend_by_hand(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """A block of queries at a time, whose scores the backward pass computes again. So memory is linear in length."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return written_out(queries, keys, values, _visible(queries, keys, scoring.window), scoring)

    if key.shape[2] <= _SMALLEST_BLOCK:
        return attend(query, key, value)
    outputs, start = [], key.shape[2] - query.shape[2]
    for queries in query.split(_SMALLEST_BLOCK, 2):
        near = slice(max(start - scoring.window + 1, 0) if scoring.window else 0, start := start + queries.shape[2])
        states = queries, key[:, :, near], value[:, :, near]
        outputs.append(checkpoint(attend, *states, use_reentrant=False, preserve_rng_state=bool(scoring.dropout)))
    return torch.cat(outputs, 2)


def written_out(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Attention on [batch, heads, length, width] with the soft cap and the sinks that SDPA lacks."""
    scores = (by_key_head(query, key) @ key.mT * scoring.scale).view(*query.shape[:3], -1)
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3, dtype=torch.promote_types(scores.dtype, torch.float32))
    weights = functional.dropout(weights[..., : key.shape[2]], scoring.dropout).to(value.dtype)
    return (by_key_head(weights, key) @ value).view(*query.shape[:3], -1)


def by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """The heads that share a key head, as that head's further queries. This saves copying the keys for each."""
    return states.reshape(len(states), key.shape[1], -1, states.shape[3])


# Compiled code stops at attention, so that it never sees the lengths.
AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(packed_attention))
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
