"""The logits of the next token for a batch of growing sequences, on models that cannot take `PackedDecoder`.

All decoders have the same methods. Prompts and rows are on the host; tokens and logits are on the device.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import sdpa_mask

from lightning_llm.data.dataset import IGNORE
from lightning_llm.modeling.packed.attention import Scoring, by_key_head, written_out
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.precision import product_dtype
from lightning_llm.modeling.transfer import send, send_ahead

CACHED_ATTENTION = "lightning_llm_cached"
# Dropping rows copies transformers' cache, so it waits until this share of them has stopped.
_IDLE_SHARE = 0.125


class Room(NamedTuple):
    """What a decoder must hold. A row that has stopped may go on past `length`, and what it then gives is of no use."""

    rows: int
    length: int
    """The longest prompt with its completion."""
    most_tokens: int


class Decoder(Protocol):
    refills: bool
    """Whether it admits further prompts while others are under way."""

    def admit(self, prompts: Sequence[Tensor], copies: int) -> Tensor:
        """Add `copies` rows for each prompt, and give the logits that follow it, [new rows, vocabulary]."""

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""

    def keep(self, rows: list[int]) -> list[int]:
        """Go on with at least these rows. Gives the earlier place of each row that is left."""


class CachingDecoder:
    """The model's own cache, on prompts that are padded on the left."""

    refills = False

    def __init__(self, causal: CausalLM, room: Room) -> None:
        self._model, self._device = causal.model, causal.model.device
        self._most_tokens, self._last_position = room.most_tokens, room.length - 1
        self._takes = inspect.signature(self._model.forward).parameters.keys()
        self._cache: Any = None
        # transformers is renaming it.
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"

    def admit(self, prompts: Sequence[Tensor], copies: int) -> Tensor:
        ids = pad_sequence(list(prompts), batch_first=True, padding_side="left")
        real = pad_sequence([torch.ones_like(ids) for ids in prompts], batch_first=True, padding_side="left")
        self._mask = send(functional.pad(real, (0, self._most_tokens), value=1), self._device)
        self._length, self._positions = ids.shape[1], (real.cumsum(1) - 1).clamp_min(0)
        logits = self._forward(send(ids, self._device))
        for number, layer in enumerate(self._cache.layers):
            if type(layer) in _ROOMY and layer.get_seq_length():
                self._cache.layers[number] = _ROOMY[type(layer)](layer, self._most_tokens)
        self._select(sources := torch.arange(len(prompts) * copies) // copies)
        return logits[send(sources, self._device)]

    def advance(self, tokens: Tensor) -> Tensor:
        self._length, self._positions = self._length + 1, (self._positions[:, -1:] + 1).clamp_max(self._last_position)
        return self._forward(tokens[:, None])

    def keep(self, rows: list[int]) -> list[int]:
        if len(rows) > (1 - _IDLE_SHARE) * len(self._positions):
            return list(range(len(self._positions)))
        self._select(torch.tensor(rows))
        return rows

    def _select(self, rows: Tensor) -> None:
        """A row that is named twice is copied."""
        self._positions, rows = self._positions[rows], send(rows, self._device)
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)

    def _forward(self, ids: Tensor) -> Tensor:
        positions = send_ahead(self._positions, self._device)
        wishes = {"position_ids": positions, "logits_to_keep": 1, "output_router_logits": False}
        inputs = {name: value for name, value in wishes.items() if name in self._takes}
        mask = self._mask[:, : self._length]
        inputs |= {"input_ids": ids, "attention_mask": mask, self._cache_name: self._cache}
        output = self._model(**inputs, use_cache=True, return_dict=True)
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits


class _RoomyLayer(DynamicLayer):
    """Writes each token into spare room. transformers' own layer copies the whole cache for every token.

    It holds the precision of the products. Under autocast a model hands over its rotated keys in float32.
    """

    keys: Any
    values: Any

    def __init__(self, filled: Any, room: int) -> None:
        vars(self).update(vars(filled))
        dtype = product_dtype(self.keys.device, self.values.dtype)
        self.keys, self.values = self.keys.to(dtype), self.values.to(dtype)
        self._room, self._stop = room, 0
        self._stores: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        held, new = self.keys.shape[2], key_states.shape[2]
        if not self._stores:
            self._stores, self._stop = [_with_room(states, self._room) for states in (self.keys, self.values)], held
        self._room, self._stop = self._room - new, self._stop + new
        keys, values = (store[:, :, self._stop - new - held : self._stop] for store in self._stores)
        keys[:, :, held:], values[:, :, held:] = key_states, value_states
        self._hold(keys, values, new)
        return keys, values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._stores = []

    def _hold(self, keys: Tensor, values: Tensor, new: int) -> None:
        self.keys, self.values = keys, values


class _RoomySlidingLayer(_RoomyLayer, DynamicSlidingWindowLayer):
    def _hold(self, keys: Tensor, values: Tensor, new: int) -> None:
        self.cumulative_length += new
        self.keys, self.values = (states[:, :, -self.sliding_window + 1 :] for states in (keys, values))


_ROOMY: dict[type, type[_RoomyLayer]] = {DynamicLayer: _RoomyLayer, DynamicSlidingWindowLayer: _RoomySlidingLayer}


def _with_room(states: Tensor, room: int) -> Tensor:
    store = states.new_empty(*states.shape[:2], states.shape[2] + room, states.shape[3])
    store[:, :, : states.shape[2]] = states
    return store


def _cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attention on a cache. Given a mask, transformers' own copies the cache for each head, and drops a soft cap."""
    scoring = Scoring(query.shape[3] ** -0.5 if scaling is None else scaling, softcap=softcap, sinks=s_aux)
    return attend_to_cache(query, key, value, attention_mask, scoring).transpose(1, 2).contiguous(), None


def attend_to_cache(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """From and to [rows, heads, length, width]. Heads that share their keys read them once."""
    if not scoring.is_plain:
        return written_out(query, key, value, visible, scoring)
    if query.shape[2] > 1:
        visible = visible.repeat(1, 1, query.shape[1] // key.shape[1], 1)
    output = functional.scaled_dot_product_attention(by_key_head(query, key), key, value, visible, scale=scoring.scale)
    return output.reshape(*query.shape[:3], -1)


def _whole_mask(**arguments: Any) -> Any:
    """Always build the mask. To find out whether it may leave it out, transformers would read the device."""
    arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


AttentionInterface.register(CACHED_ATTENTION, _cached_attention)
AttentionMaskInterface.register(CACHED_ATTENTION, _whole_mask)


class RecomputingDecoder:
    """Runs the whole sequences again for each token, as training would. It suits every model."""

    refills = False

    def __init__(self, causal: CausalLM, room: Room) -> None:
        self._causal, self._longest = causal, room.length - 1

    def admit(self, prompts: Sequence[Tensor], copies: int) -> Tensor:
        self._sequences = [ids for ids in prompts for _ in range(copies)]
        return self._logits(prompts).repeat_interleave(copies, 0)

    def advance(self, tokens: Tensor) -> Tensor:
        grown = zip(self._sequences, tokens.cpu()[:, None], strict=True)
        self._sequences = [torch.cat(parts)[: self._longest] for parts in grown]
        return self._logits(self._sequences)

    def keep(self, rows: list[int]) -> list[int]:
        self._sequences = [self._sequences[row] for row in rows]
        return rows

    def _logits(self, sequences: Sequence[Tensor]) -> Tensor:
        # Only a position that predicts a label gets logits, so each sequence ends in a token that stands for one.
        ids = torch.cat([part for ids in sequences for part in (ids, ids[-1:])])
        lengths = [len(ids) + 1 for ids in sequences]
        positions = torch.cat([torch.arange(length) for length in lengths])
        labels = ids.where(positions.roll(-1) == 0, IGNORE)
        row = ids[None], positions[None], labels[None], lengths
        return self._causal.predictions(row, len(sequences))(slice(None))
