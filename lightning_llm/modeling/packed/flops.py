"""The useful arithmetic of a pass.

Useful are the matrix products that the result needs: none for padding, for a masked score, for an expert that a token
does not visit, for a frozen weight's gradient or for a recomputed activation.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from transformers import PreTrainedModel

from lightning_llm.modeling.loading.quantization import shape_of
from lightning_llm.modeling.packed.segments import Segments
from lightning_llm.modeling.precision import holds_experts


class Attending(NamedTuple):
    """One attention layer: the multiplications for each pair of a query and a key, and its window."""

    size: int
    window: int | None


class Count:
    flops = 0.0


_count: ContextVar[Count | None] = ContextVar("count", default=None)


@contextmanager
def counting() -> Iterator[Count]:
    """Adds up the passes of the block, a reference's and a sampler's too."""
    token = _count.set(count := Count())
    try:
        yield count
    finally:
        _count.reset(token)
        if (outer := _count.get()) is not None:
            outer.flops += count.flops


class Cost:
    """The FLOPs of a language model's passes. A vision tower and a recurrence's own arithmetic are left out."""

    def __init__(self, model: PreTrainedModel, attention: Sequence[Attending], causal: bool) -> None:
        config = model.config.get_text_config()
        body = list((model.get_decoder() if causal else model.base_model).modules())
        head = model.get_output_embeddings() or nn.Identity()
        after = head.modules() if causal else set(model.modules()) - set(body)
        visited = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
        self._body, self._head = _sizes(set(body) - set(head.modules()), visited), _sizes(after, visited)
        self._attention = attention

    def add(self, segments: Segments, targets: int) -> None:
        """Count a pass, and its backward pass if it will have one."""
        if (count := _count.get()) is None:
            return
        learns = torch.is_grad_enabled()
        for rows, (size, trained) in ((sum(segments.lengths), self._body), (targets, self._head)):
            count.flops += 2 * rows * (2 * size + trained if learns else size)
        pairs = {window: _pairs(segments, window) for window in {layer.window for layer in self._attention}}
        count.flops += 2 * (3 if learns else 1) * sum(size * pairs[window] for size, window in self._attention)


def _sizes(modules: Iterable[nn.Module], experts_visited: int | None) -> tuple[float, float]:
    """The weights that multiply each token: all of them, and those that train."""
    size = trained = 0.0
    for module in (module for module in modules if not isinstance(module, nn.Embedding)):
        # Quantised experts are held by a parametrization.
        is_stacked = holds_experts(module) or isinstance(module, ParametrizationList)
        for name, weight in module.named_parameters(recurse=False):
            if len(shape := shape_of(weight)) > 1 and "bias" not in name:
                share = experts_visited / shape[0] if experts_visited and is_stacked else 1
                used = math.prod(shape) * share
                size, trained = size + used, trained + used * weight.requires_grad
    return size, trained


def _pairs(segments: Segments, window: int | None) -> int:
    def causal(length: int) -> int:
        full = min(length, window or length)
        return full * (full + 1) // 2 + (length - full) * full

    if not segments.causal:
        return sum(2 * causal(length) - length for length in segments.lengths)
    spans = zip(segments.lengths, segments.keys.lengths, strict=True)
    return sum(causal(keys) - causal(keys - own) for own, keys in spans)
