"""The logits of the next token for a batch of growing sequences, with a key-value cache or without.

Both decoders have the same methods. Prompts and rows are on the host; tokens and logits are on the device.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import sdpa_mask

from lightning_llm.data.dataset import IGNORE
from lightning_llm.modeling.packed.attention import Scoring, by_key_head, written_out
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.precision import product_dtype
from lightning_llm.modeling.transfer import send, send_ahead

CACHED_ATTENTION = "lightning_llm_cached"


class CachingDecoder:
    """The model's own cache, on prompts that are padded on the left. It has room for `most_tokens` after them."""

    def __init__(self, model: PreTrainedModel, most_tokens: int) -> None:
        self._model, self._device, self._most_tokens = model, model.device, most_tokens
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._cache: Any = None
        # transformers is renaming it.
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"

    def start(self, prompts: Sequence[Tensor]) -> Tensor:
        """The logits that follow each prompt, [prompts, vocabulary]."""
        ids = pad_sequence(list(prompts), batch_first=True, padding_side="left")
        real = pad_sequence([torch.ones_like(ids) for ids in prompts], batch_first=True, padding_side="left")
        self._mask = send(functional.pad(real, (0, self._most_tokens), value=1), self._device)
        self._length, self._positions = ids.shape[1], (real.cumsum(1) - 1).clamp_min(0)
        logits = self._forward(send(ids, self._device))
        for number, layer in enumerate(self._cache.layers):
            if type(layer) in _ROOMY and layer.get_seq_length():
                self._cache.layers[number] = _ROOMY[type(layer)](layer, self._most_tokens)
        return logits

    def select(self, rows: Tensor) -> None:
        """Go on with these rows only. A row that is named twice is copied."""
        self._positions, rows = self._positions[rows], send(rows, self._device)
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""
        self._length, self._positions = self._length + 1, self._positions[:, -1:] + 1
        return self._forward(tokens[:, None])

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
    if not scoring.is_plain:
        return written_out(query, key, value, attention_mask, scoring).transpose(1, 2).contiguous(), None
    if query.shape[2] > 1:
        attention_mask = attention_mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
    output = functional.scaled_dot_product_attention(
        by_key_head(query, key), key, value, attention_mask, scale=scoring.scale
    )
    return output.reshape(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


def _whole_mask(**arguments: Any) -> Any:
    """Always build the mask. To find out whether it may leave it out, transformers would read the device."""
    arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


AttentionInterface.register(CACHED_ATTENTION, _cached_attention)
AttentionMaskInterface.register(CACHED_ATTENTION, _whole_mask)


class RecomputingDecoder:
    """Runs the whole sequences again for each token, as training would. It suits every model."""

    def __init__(self, causal: CausalLM) -> None:
        self._causal = causal

    def start(self, prompts: Sequence[Tensor]) -> Tensor:
        self._sequences = list(prompts)
        # Only a position that predicts a label gets logits, so each sequence ends in a token that stands for one.
        ids = torch.cat([part for ids in prompts for part in (ids, ids[-1:])])
        lengths = [len(ids) + 1 for ids in prompts]
        positions = torch.cat([torch.arange(length) for length in lengths])
        labels = ids.where(positions.roll(-1) == 0, IGNORE)
        return self._causal.predictions((ids[None], positions[None], labels[None], lengths), len(prompts))(slice(None))

    def select(self, rows: Tensor) -> None:
        self._sequences = [self._sequences[row] for row in rows.tolist()]

    def advance(self, tokens: Tensor) -> Tensor:
        return self.start([torch.cat(parts) for parts in zip(self._sequences, tokens.cpu()[:, None], strict=True)])


Decoder = CachingDecoder | RecomputingDecoder
