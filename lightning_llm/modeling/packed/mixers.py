"""The recurrent and convolutional blocks of a hybrid model, kept to one sequence at a time within a packed row.

Attention, the feed-forward blocks and the head still see the packed row. Only these blocks are told the sequences'
boundaries or, where their kernels take none, see the row as a few padded batches.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lightning_llm.compat.torch import no_torch_function
from lightning_llm.modeling.packed.segments import Segments, padded_batches
from lightning_llm.modeling.transfer import send

Mixing = Literal["boundaries", "batches"]
_MOST_BATCHES = 4


def mixes(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d | nn.RNNBase)


def mixers_of(decoder: nn.Module) -> list[nn.Module]:
    """The blocks of a decoder's layers that hold a convolution or a recurrence."""
    layers = (module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer))
    return [block for layer in layers for block in layer.children() if any(map(mixes, block.modules()))]


class Separation:
    """Keeps one row's sequences apart in a block. `in_lockstep` runs it equally often for any row, for sharding."""

    def __init__(self, segments: Segments, mixing: Mixing, in_lockstep: bool) -> None:
        self._segments, self._mixing, self._in_lockstep = segments, mixing, in_lockstep

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "attention_mask" in kwargs:
            # Padding follows a sequence's last token, where a causal block cannot see it.
            kwargs["attention_mask"] = None
        if self._mixing == "boundaries":
            return forward(*args, **kwargs | self._boundaries)
        batches, back = self._batches
        outputs = []
        for index in batches:
            named = {name: self._take(value, index) for name, value in kwargs.items()}
            outputs.append(forward(*(self._take(value, index) for value in args), **named))
        states = [output[0] if isinstance(output, tuple) else output for output in outputs]
        row = torch.cat([batch.flatten(0, 1) for batch in states]).index_select(0, back)[None]
        return (row, *outputs[0][1:]) if isinstance(outputs[0], tuple) else row

    def _take(self, value: Any, index: Tensor) -> Any:
        if isinstance(value, Tensor) and value.shape[:2] == (1, sum(self._segments.lengths)):
            return value.squeeze(0).index_select(0, index.flatten()).unflatten(0, index.shape)
        return value

    @cached_property
    def _boundaries(self) -> dict[str, Tensor]:
        """The sequences' boundaries, under the names that causal-conv1d, mamba-ssm and flash-linear-attention get."""
        numbers = torch.repeat_interleave(torch.tensor(self._segments.lengths)).int()[None]
        return {"seq_idx": send(numbers, self._segments.device), "cu_seq_lens_q": self._segments.offsets}

    @cached_property
    def _batches(self) -> tuple[list[Tensor], Tensor]:
        """Each batch's places in the row, and where in their outputs each token of the row lies."""
        padding = 1.25
        while len(batches := list(padded_batches(self._segments.lengths, padding))) > _MOST_BATCHES:
            padding *= 1.25
        places, real = (torch.cat([part.flatten() for part in parts]) for parts in zip(*batches, strict=True))
        back = real.nonzero().flatten()[places[real].argsort()]
        indices = [index for index, _ in batches]
        indices += [indices[-1][:1, :2]] * (_MOST_BATCHES - len(indices) if self._in_lockstep else 0)
        return [send(index, self._segments.device) for index in indices], send(back, self._segments.device)


class Unpadded(Tensor):
    """A padding mask of ones. A hybrid model asks whether it is one, and this answers without reading the device."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    __hash__ = Tensor.__hash__

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return torch.ones(self.shape, dtype=self.dtype).eq(other)
