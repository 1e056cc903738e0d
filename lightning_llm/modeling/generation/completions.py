"""Several completions for each of a batch of prompts. The model's own generation settings have no say."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_llm.modeling import lockstep
from lightning_llm.modeling.generation.batching import Batch, Group
from lightning_llm.modeling.generation.decoding import (
    CACHED_ATTENTION,
    CachingDecoder,
    Decoder,
    RecomputingDecoder,
    Room,
)
from lightning_llm.modeling.generation.packed_decoding import PackedDecoder
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.packed.attention import IMPLEMENTATION, Unsupported
from lightning_llm.modeling.packed.flops import counting
from lightning_llm.modeling.packed.forward import Runner
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.probe import failure_of, tolerance_of
from lightning_llm.modeling.packed.segments import Segments
from lightning_llm.modeling.precision import cast_once, product_dtype
from lightning_llm.modeling.state import evaluating, quiet
from lightning_llm.modeling.transfer import send


class Prompts(NamedTuple):
    """Prompts on the host, whose completions follow from one seed whatever else is sampled with them."""

    ids: Sequence[Tensor]
    seed: int
    limits: Sequence[int] | None = None
    """The most tokens for each prompt, where that is less than for others."""


class Budget(NamedTuple):
    """The most rows to sample at once, and the most bytes for their cache. A prompt's copies always run together."""

    rows: int | None = None
    memory: int | None = None


class _Way(NamedTuple):
    decoder: Callable[[CausalLM, Room], Decoder]
    attention: str | None


class Sampler:
    """Samples completions from a causal model. `fallback` says why there is no key-value cache, if there is none.

    Tokens from `vocabulary` on are the padding of the model's head, and are never drawn.
    """

    def __init__(self, causal: CausalLM, sampling: Sampling, stops: Sequence[int], vocabulary: int) -> None:
        self.stops = list(stops)
        self._causal, self._model, self._runner = causal, causal.model, Runner(causal.model)
        self._sampling, self._vocabulary = sampling, vocabulary
        # SDPA drops a soft cap, and small scores would hide that from the probe.
        capped = getattr(self._model.config.get_text_config(), "attn_logit_softcapping", 0)
        ways = [_Way(CachingDecoder, CACHED_ATTENTION if causal.route.packed else "eager" if capped else None)]
        if causal.route.packed and causal.route.mixing is None:
            ways.insert(0, _Way(PackedDecoder, IMPLEMENTATION))
        for self._way in ways:
            with torch.autocast(self._model.device.type, enabled=False), self._decoding():
                if (reason := failure_of(self._check_cache)) is None:
                    break
        else:
            self._way = self._way._replace(decoder=RecomputingDecoder)
        self.fallback = reason and f"{type(self._model).__name__} samples without a key-value cache, as {reason}."

    def sample(
        self, batches: Sequence[Prompts], copies: int, most_tokens: int, budget: Budget | None = None
    ) -> list[list[list[int]]]:
        """For each batch, `copies` completions of each prompt in turn, each with its stop token if it reached one.

        A prompt is computed once for all its copies. Given no batches, it only takes part in a sharded model's passes.
        The draws are the same under any `budget`.
        """
        of_batches = [_groups(batch, copies, most_tokens) for batch in batches]
        groups = [group for own in of_batches for group in own]
        with self._decoding():
            # Without a cache each token computes its whole sequence again, which is no useful arithmetic.
            with counting():
                self._complete(groups, self._room(groups, most_tokens, budget))
            if groups:
                self._count(groups)
        return [[completion for group in own for completion in group.completions] for own in of_batches]

    def rows_at_once(self, batches: Sequence[Prompts], copies: int, most_tokens: int, budget: Budget) -> int:
        return self._room(
            [g for batch in batches for g in _groups(batch, copies, most_tokens)], most_tokens, budget
        ).rows

    def try_out(self, prompts: Sequence[Tensor], copies: int, most_tokens: int, budget: Budget | None = None) -> None:
        """Take all the memory that `sample` could: the cache has room for every token from the first on."""
        if self.fallback:
            return
        groups = _groups(Prompts(prompts, 0), copies, most_tokens)
        with self._decoding():
            decoder = self._way.decoder(self._causal, room := self._room(groups, most_tokens, budget))
            rows = len(decoder.admit(prompts[: room.rows // copies], copies))
            self._weights(decoder.advance(send(torch.zeros(rows, dtype=torch.long), self._model.device)))
            # Dropping the rows that have stopped copies others, a layer at a time.
            decoder.keep(list(range(rows // 8 + 1, rows)) or [0])
        self._count([group._replace(completions=[[0] * most_tokens] * copies) for group in groups])

    def _complete(self, groups: list[Group], room: Room) -> None:
        Batch(self._model, partial(self._way.decoder, self._causal), room, self._weights, self.stops).complete(groups)

    def _weights(self, logits: Tensor) -> Tensor:
        return self._sampling.weights(logits[:, : self._vocabulary])

    def _room(self, groups: list[Group], most_tokens: int, budget: Budget | None) -> Room:
        if not groups:
            return Room(1, 2, most_tokens)
        route, copies = self._causal.route, len(groups[0].completions)
        length, (rows, memory) = max(len(group.ids) + group.limit for group in groups), budget or Budget()
        widths = [shape.key_heads * (shape.width + shape.value_width) for shape in route.shapes if route.packed]
        a_token = sum(widths or [layer.size for layer in route.attention])
        a_row = max(a_token * length * product_dtype(self._model.device, self._model.dtype).itemsize, 1)
        most = min(rows or len(groups) * copies, len(groups) * copies if memory is None else memory // a_row)
        return Room(min(max(most, copies), len(groups) * copies), length, most_tokens)

    def _count(self, groups: list[Group]) -> None:
        """Count the FLOPs that the completions need: each prompt once, and each token but the last."""
        lengths, shared = [], []
        for group in groups:
            own = [len(ids) - 1 for ids in group.completions if len(ids) > 1]
            lengths += [len(group.ids), *own]
            shared += [0, *[len(group.ids)] * len(own)]
        targets = len(groups) + sum(len(ids) - 1 for group in groups for ids in group.completions)
        self._causal.cost.add(Segments(lengths, self._model.device, shared), targets)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        model = self._model
        # A sharded model gathers its weights anew for each pass.
        cast = nullcontext() if lockstep.is_sharded(model) else cast_once(model, model.device)
        with torch.no_grad(), evaluating(model), self._runner.decoding(self._way.attention), quiet(), cast:
            yield
        # Weights that autocast has cast without a gradient must not be reused by the pass that trains.
        torch.clear_autocast_cache()

    def _check_cache(self) -> None:
        """Prompts of unlike length, copied and moved rows, and later tokens must all give what training computes."""
        ids = torch.arange(self._vocabulary // 4, self._vocabulary // 4 + 12) % self._vocabulary
        results = []
        for kind in (self._way.decoder, RecomputingDecoder):
            decoder = kind(self._causal, Room(4, 8, 2))
            logits = [decoder.admit([ids[:5], ids[5:7]], 2)[::2], decoder.advance(ids[7:11].to(self._model.device))]
            decoder.keep([2])
            results.append(torch.cat([*logits, decoder.advance(ids[11:].to(self._model.device))]).float())
        errors = (results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1).clamp_min(1e-20)
        # Rounding can send a token to another expert, so the worst is excused.
        if not errors.sort().values[-2] <= tolerance_of(self._model):
            raise Unsupported("its cache changes its output")


def _groups(batch: Prompts, copies: int, most_tokens: int) -> list[Group]:
    limits, dice = batch.limits or [most_tokens] * len(batch.ids), (len(batch.ids) * copies, batch.seed)
    return [
        Group(ids, min(limit, most_tokens), [[] for _ in range(copies)], dice, number * copies)
        for number, (ids, limit) in enumerate(zip(batch.ids, limits, strict=True))
    ]
