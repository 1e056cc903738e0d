"""Several completions for each of a batch of prompts. The model's own generation settings have no say."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_llm.modeling import lockstep
from lightning_llm.modeling.generation.decoding import CACHED_ATTENTION, CachingDecoder, Decoder, RecomputingDecoder
from lightning_llm.modeling.generation.sampling import Dice, Sampling
from lightning_llm.modeling.packed.attention import Unsupported
from lightning_llm.modeling.packed.flops import counting
from lightning_llm.modeling.packed.forward import Runner
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.probe import failure_of, tolerance_of
from lightning_llm.modeling.packed.segments import Segments
from lightning_llm.modeling.precision import cast_once
from lightning_llm.modeling.state import evaluating, quiet
from lightning_llm.modeling.transfer import has_queue, send

# Dropping rows copies the cache, so it waits until this share of them has stopped.
_IDLE_SHARE = 0.125
# A GPU draws this many tokens before the host looks for stop tokens among them. The draws are the same either way.
_TOKENS_A_READ = 16


class Prompts(NamedTuple):
    """Prompts on the host, whose completions follow from one seed whatever else is sampled with them."""

    ids: Sequence[Tensor]
    seed: int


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
        self._attention = CACHED_ATTENTION if causal.route.packed else "eager" if capped else None
        with torch.autocast(self._model.device.type, enabled=False), self._decoding():
            reason = failure_of(self._check_cache)
        self.fallback = reason and f"{type(self._model).__name__} samples without a key-value cache, as {reason}."

    def sample(
        self, batches: Sequence[Prompts], copies: int, most_tokens: int, at_once: int | None = None
    ) -> list[list[list[int]]]:
        """For each batch, `copies` completions of each prompt in turn, each with its stop token if it reached one.

        A prompt is computed once for all its copies. Given no batches, it only takes part in a sharded model's passes.
        With `at_once`, only that many prompts are in the cache at a time, and the draws are the same.
        """
        prompts = [ids for batch in batches for ids in batch.ids]
        counts = [len(batch.ids) * copies for batch in batches]
        completions: list[list[int]] = [[] for _ in range(sum(counts))]
        size = at_once or len(prompts) or 1
        with self._decoding():
            for start in range(0, len(prompts) or 1, size):
                dice = Dice(counts or [1], [batch.seed for batch in batches] or [0], first=start * copies)
                own = prompts[start : start + size] or [torch.zeros(1, dtype=torch.long)]
                # Without a cache each token computes its whole sequence again, which is no useful arithmetic.
                with counting():
                    self._complete(own, completions[start * copies : (start + size) * copies], dice, most_tokens)
            if prompts:
                self._count(prompts, completions)
        rest = iter(completions)
        return [[next(rest) for _ in range(count)] for count in counts]

    def try_out(self, prompts: Sequence[Tensor], copies: int, most_tokens: int, at_once: int | None = None) -> None:
        """Take all the memory that `sample` could: the cache has room for every token from the first on."""
        if self.fallback:
            return
        own, decoder = prompts[:at_once], CachingDecoder(self._model, most_tokens)
        with self._decoding():
            decoder.start(own)
            decoder.select(rows := torch.arange(len(own) * copies) // copies)
            logits = decoder.advance(send(torch.zeros_like(rows), self._model.device))
            self._sampling.weights(logits[:, : self._vocabulary])
            # Dropping the rows that have stopped copies the cache, a layer at a time.
            decoder.select(torch.arange(len(rows)))
        self._count(list(prompts), [[0] * most_tokens] * (len(prompts) * copies))

    def _complete(self, prompts: list[Tensor], completions: list[list[int]], dice: Dice, most_tokens: int) -> None:
        decoder = RecomputingDecoder(self._causal) if self.fallback else CachingDecoder(self._model, most_tokens)
        rows, unfinished = torch.arange(len(completions) or 1), set(range(len(completions)))
        logits = decoder.start(prompts)
        decoder.select(sources := rows // (len(rows) // len(prompts)))
        logits = logits[send(sources, logits.device)]
        # The ranks of a sharded model also ask each other whether they have finished, which is a second read.
        interval = _TOKENS_A_READ * (1 + lockstep.is_sharded(self._model)) if has_queue(logits.device) else 1
        unread = []
        for length in range(1, most_tokens + 1):
            unread.append(tokens := dice.draw(self._sampling.weights(logits[:, : self._vocabulary]), rows))
            if length % interval == 0 or length == most_tokens:
                for row, drawn in zip(rows.tolist(), torch.stack(unread, 1).tolist(), strict=True):
                    if row in unfinished and self._extend(completions[row], drawn):
                        unfinished.remove(row)
                if length == most_tokens or not lockstep.most(self._model, len(unfinished)):
                    return
                rows, tokens = _without_idle(decoder, rows, tokens, unfinished)
                unread = []
            logits = decoder.advance(tokens)

    def _extend(self, completion: list[int], drawn: list[int]) -> bool:
        """Add `drawn` to the completion up to a stop token, and return whether there is one."""
        stop = next((place for place, token in enumerate(drawn) if token in self.stops), None)
        completion += drawn if stop is None else drawn[: stop + 1]
        return stop is not None

    def _count(self, prompts: list[Tensor], completions: list[list[int]]) -> None:
        """Count the FLOPs that the completions need: each prompt once, and each token but the last."""
        copies, lengths, shared = len(completions) // len(prompts), [], []
        for number, prompt in enumerate(prompts):
            own = [len(ids) - 1 for ids in completions[number * copies : (number + 1) * copies] if len(ids) > 1]
            lengths += [len(prompt), *own]
            shared += [0, *[len(prompt)] * len(own)]
        targets = len(prompts) + sum(len(ids) - 1 for ids in completions)
        self._causal.cost.add(Segments(lengths, self._model.device, shared), targets)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        model = self._model
        # A sharded model gathers its weights anew for each pass.
        cast = nullcontext() if lockstep.is_sharded(model) else cast_once(model, model.device)
        with torch.no_grad(), evaluating(model), self._runner.decoding(self._attention), quiet(), cast:
            yield
        # Weights that autocast has cast without a gradient must not be reused by the pass that trains.
        torch.clear_autocast_cache()

    def _check_cache(self) -> None:
        """Padding, copied rows and later tokens must all give what training computes."""
        ids = torch.arange(self._vocabulary // 4, self._vocabulary // 4 + 11) % self._vocabulary
        results = []
        for decoder in (CachingDecoder(self._model, 2), RecomputingDecoder(self._causal)):
            logits = [decoder.start([ids[:5], ids[5:7]])]
            for rows, tokens in (([1, 0, 1], ids[7:10]), ([2], ids[10:])):
                decoder.select(torch.tensor(rows))
                logits.append(decoder.advance(tokens.to(self._model.device)))
            results.append(torch.cat(logits).float())
        errors = (results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1).clamp_min(1e-20)
        # Rounding can send a token to another expert, so the worst is excused.
        if not errors.sort().values[-2] <= tolerance_of(self._model):
            raise Unsupported("its cache changes its output")


def _without_idle(decoder: Decoder, rows: Tensor, tokens: Tensor, unfinished: set[int]) -> tuple[Tensor, Tensor]:
    """Drop finished rows. One always stays, since a finished rank still takes part in a sharded model's passes."""
    kept = [place for place, row in enumerate(rows.tolist()) if row in unfinished] or [0]
    if len(kept) > (1 - _IDLE_SHARE) * len(rows):
        return rows, tokens
    decoder.select(places := torch.tensor(kept))
    return rows[places], tokens[send(places, tokens.device)]
