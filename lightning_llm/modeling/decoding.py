"""The logits of the next token for a batch of growing sequences, with a key-value cache or without."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer

from lightning_llm.engine.dataset import IGNORE
from lightning_llm.modeling.causal import CausalLM

_ROOM = 64


class Decoder(Protocol):
    def start(self, prompts: Sequence[Tensor]) -> Tensor:
        """The logits that follow each prompt, [prompts, vocabulary]."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows only. A row that is named twice is copied."""

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""


class CachingDecoder:
    """The model's own attention and cache, on prompts that are padded on the left."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._cache: Any = None
        # transformers is renaming it.
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"

    def start(self, prompts: Sequence[Tensor]) -> Tensor:
        self._mask = pad_sequence([torch.ones_like(ids) for ids in prompts], batch_first=True, padding_side="left")
        positions = (self._mask.cumsum(1) - 1).clamp_min(0)
        logits = self._forward(pad_sequence(list(prompts), batch_first=True, padding_side="left"), positions)
        for number, layer in enumerate(self._cache.layers):
            if type(layer) is DynamicLayer:
                self._cache.layers[number] = _RoomyLayer(layer)
        return logits

    def select(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        positions = self._mask.sum(1, keepdim=True)
        self._mask = torch.cat([self._mask, torch.ones_like(positions)], 1)
        return self._forward(tokens[:, None], positions)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        wishes = {"position_ids": positions, "logits_to_keep": 1, "output_router_logits": False}
        inputs = {name: value for name, value in wishes.items() if name in self._takes}
        inputs |= {"input_ids": ids, "attention_mask": self._mask, self._cache_name: self._cache}
        output = self._model(**inputs, use_cache=True, return_dict=True)
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits


class _RoomyLayer(DynamicLayer):
    """Writes each token into spare room. transformers' own layer copies the whole cache for every token."""

    def __init__(self, filled: DynamicLayer) -> None:
        vars(self).update(vars(filled))
        self._stores: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        if not self._stores or stop > self._stores[0].shape[2]:
            self._stores = [_with_room(states, stop + _ROOM) for states in (self.keys, self.values)]
        keys, values = (store[:, :, :stop] for store in self._stores)
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._stores = []


def _with_room(states: Any, length: int) -> Tensor:
    store: Tensor = states.new_empty(*states.shape[:2], length, states.shape[3])
    store[:, :, : states.shape[2]] = states
    return store


class RecomputingDecoder:
    """Runs the whole sequences again for each token, as training would. It suits every model."""

    def __init__(self, causal: CausalLM) -> None:
        self._causal = causal

    def start(self, prompts: Sequence[Tensor]) -> Tensor:
        self._sequences = list(prompts)
        # Only a position that predicts a label gets logits, so each sequence ends in a token that stands for one.
        ids = torch.cat([part for ids in prompts for part in (ids, ids[-1:])])
        lengths = [len(ids) + 1 for ids in prompts]
        positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])
        labels = ids.where(positions.roll(-1) == 0, IGNORE)
        return self._causal.predictions((ids[None], positions[None], labels[None], lengths), len(prompts))(slice(None))

    def select(self, rows: Tensor) -> None:
        self._sequences = [self._sequences[row] for row in rows.tolist()]

    def advance(self, tokens: Tensor) -> Tensor:
        return self.start([torch.cat(parts) for parts in zip(self._sequences, tokens[:, None], strict=True)])
