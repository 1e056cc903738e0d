"""Decoding on the fast path, with a cache of our own in which rows come and go.

The model sees one packed row: whole prompts, or one token of each sequence. Its attention is ours, and keeps each
layer's keys and values as [rows, heads, positions, width]. The rows in use are always the first ones.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lightning_llm.modeling.generation.decoding import Room, attend_to_cache
from lightning_llm.modeling.packed.attention import (
    HeadShape,
    PackedMask,
    Scoring,
    Unsupported,
    attend_by_segment,
    current_mask,
)
from lightning_llm.modeling.packed.forward import at_rows, feeding
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.segments import Segments, share_prompts, shared_starts
from lightning_llm.modeling.transfer import send, send_ahead

_Stores = tuple[Tensor, Tensor]
_Attend = Callable[[Tensor, Tensor, Tensor, Scoring, _Stores, HeadShape], Tensor]
"""From a layer's query, key and value [T, heads, width], and its cache."""


class PackedDecoder:
    """A `Decoder` for a model whose route is packed and has no mixers. It needs packed attention switched on."""

    refills = True

    def __init__(self, causal: CausalLM, room: Room) -> None:
        self._model, self._route, self._room = causal.model, causal.route, room
        self._device = causal.model.device
        self.stores: list[_Stores] = []
        self._lengths = torch.zeros(0, dtype=torch.long)

    def admit(self, prompts: Sequence[Tensor], copies: int) -> Tensor:
        """What prompts have in common, such as a system prompt, is computed once."""
        lengths = list(map(len, prompts))
        shared = shared_starts(prompts) if self._route.shares_prompts else [0] * len(prompts)
        segments, kept = share_prompts(lengths, shared, self._device)
        sizes = torch.tensor(lengths)
        positions = torch.cat(list(map(torch.arange, lengths)))
        firsts = len(self._lengths) + copies * torch.arange(len(prompts)).repeat_interleave(sizes)
        rows, places = send(firsts + torch.arange(copies)[:, None], self._device), send(positions[None], self._device)
        kernels = self._route.branch_kernels if segments.shared else self._route.kernels

        def attend(
            query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, stores: _Stores, shape: HeadShape
        ) -> Tensor:
            for store, states in zip(stores, (key, value), strict=True):
                store[rows, :, places] = states.index_select(0, segments.key_places) if segments.shared else states
            return kernels.get((shape, query.dtype), attend_by_segment)(query, key, value, segments, scoring)

        last = torch.tensor(segments.lengths).cumsum(0) - 1
        logits = self._forward(torch.cat(list(prompts))[kept], positions[kept], segments, attend, last)
        self._lengths = torch.cat([self._lengths, sizes.repeat_interleave(copies)])
        return logits[send(torch.arange(len(prompts) * copies) // copies, self._device)]

    def advance(self, tokens: Tensor) -> Tensor:
        positions = self._lengths.clamp_max(self._room.length - 1)
        self._lengths, seen = positions + 1, int(positions.max()) + 1
        rows, places = send(torch.stack([torch.arange(len(positions)), positions]), self._device)

        @cache
        def visible(window: int | None) -> Any:
            back = places[:, None, None, None] - torch.arange(seen, device=self._device)
            return back >= 0 if window is None else (back >= 0) & (back < window)

        def attend(
            query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, stores: _Stores, _: HeadShape
        ) -> Tensor:
            keys, values = (store[: len(query), :, :seen] for store in stores)
            keys[rows, :, places], values[rows, :, places] = key, value
            return attend_to_cache(query[:, :, None], keys, values, visible(scoring.window), scoring)[
                :, :, 0
            ].contiguous()

        return self._forward(tokens, positions, Segments([1] * len(positions), self._device), attend)

    def keep(self, rows: list[int]) -> list[int]:
        """The last rows move into the gaps, and no other is copied."""
        wanted, movers = set(rows), (row for row in rows if row >= len(rows))
        order = [place if place in wanted else next(movers) for place in range(len(rows))]
        if moves := [(place, row) for place, row in enumerate(order) if place != row]:
            gaps, sources = send(torch.tensor(moves).T, self._device)
            longest = int(self._lengths.max())
            for store in (store[:, :, :longest] for stores in self.stores for store in stores):
                store[gaps] = store[sources]
        self._lengths = self._lengths[order]
        return order

    def _forward(
        self, ids: Tensor, positions: Tensor, segments: Segments, attend: _Attend, last: Tensor | None = None
    ) -> Tensor:
        """The logits of every token, or of those at the places `last`."""
        layers, mask = count(), PackedMask(segments)

        def kernel(query: Tensor, key: Tensor, value: Tensor, given: Segments, scoring: Scoring) -> Tensor:
            if given is not segments:
                raise Unsupported("its attention is chunked")
            if (layer := next(layers)) == len(self.stores):
                self.stores.append((self._new_store(key), self._new_store(value)))
            return attend(query, key, value, scoring, self.stores[layer], mask.seen[-1])

        mask.kernel = kernel
        inputs = send_ahead(
            {"input_ids": ids[None], "position_ids": positions[None] + self._route.first_position}, self._device
        )
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs |= {"output_router_logits": False} if self._route.balanced else {}
        rows = None if last is None else send(last, self._device)

        def chosen(states: Tensor) -> Tensor:
            return states if rows is None else at_rows(states, rows)[None]

        selects = self._route.selects_rows
        token = current_mask.set(mask)
        try:
            with feeding(self._model.get_output_embeddings(), chosen) if selects else nullcontext():
                logits: Tensor = self._model(**inputs, use_cache=False, return_dict=True).logits
        finally:
            current_mask.reset(token)
        return (logits if selects else chosen(logits))[0]

    def _new_store(self, states: Tensor) -> Tensor:
        """Of zeros, since a weight of 0 would not hide a NaN that the memory happened to hold."""
        return states.new_zeros(self._room.rows, states.shape[1], self._room.length, states.shape[2])
