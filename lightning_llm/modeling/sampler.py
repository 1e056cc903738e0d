"""Several completions for each of a batch of prompts. The model's own generation settings have no say."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_llm.modeling import lockstep
from lightning_llm.modeling.attention import Unsupported
from lightning_llm.modeling.causal import CausalLM
from lightning_llm.modeling.decoding import CachingDecoder, Decoder, RecomputingDecoder
from lightning_llm.modeling.drawing import Dice, Sampling
from lightning_llm.modeling.forward import Runner
from lightning_llm.modeling.probe import failure_of, tolerance_of
from lightning_llm.modeling.state import evaluating, quiet

# Dropping rows copies the cache, so it waits until this share of them has stopped.
_IDLE_SHARE = 0.125


class Sampler:
    """Build it as `CausalLM` is built. `fallback` says why there is no key-value cache, if there is none.

    Tokens from `vocabulary` on are the padding of the model's head, and are never drawn.
    """

    def __init__(self, causal: CausalLM, sampling: Sampling, stops: Sequence[int], vocabulary: int) -> None:
        self.stops = list(stops)
        self._causal, self._model, self._runner = causal, causal.model, Runner(causal.model)
        self._sampling, self._vocabulary = sampling, vocabulary
        # SDPA drops a soft cap, and small scores would hide that from the probe.
        self._attention = (
            "eager" if getattr(self._model.config.get_text_config(), "attn_logit_softcapping", 0) else None
        )
        with self._decoding(), torch.autocast(self._model.device.type, enabled=False):
            reason = failure_of(self._check_cache)
        self.fallback = reason and f"{type(self._model).__name__} samples without a key-value cache, as {reason}."

    def sample(self, prompts: Sequence[Tensor], copies: int, most_tokens: int, seed: int) -> list[list[int]]:
        """`copies` completions of each prompt in turn, each with its stop token if it reached one.

        A prompt is computed once for all its copies.
        """
        completions: list[list[int]] = [[] for _ in range(len(prompts) * copies)]
        rows, unfinished, dice = (
            torch.arange(len(completions)),
            set(range(len(completions))),
            Dice(len(completions), seed),
        )
        decoder = RecomputingDecoder(self._causal) if self.fallback else CachingDecoder(self._model)
        with self._decoding():
            logits = decoder.start(prompts)
            decoder.select(sources := (rows // copies).to(logits.device))
            logits = logits[sources]
            while True:
                tokens = dice.draw(self._sampling.weights(logits[:, : self._vocabulary]), rows)
                for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
                    if row in unfinished:
                        completions[row].append(token)
                        if token in self.stops or len(completions[row]) == most_tokens:
                            unfinished.remove(row)
                if not lockstep.most(self._model, len(unfinished)):
                    return completions
                rows, tokens = _without_idle(decoder, rows, tokens, unfinished)
                logits = decoder.advance(tokens)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with torch.no_grad(), evaluating(self._model), self._runner.attending(self._attention), quiet():
            yield
        # Weights that autocast has cast without a gradient must not be reused by the pass that trains.
        torch.clear_autocast_cache()

    def _check_cache(self) -> None:
        """Padding, copied rows and later tokens must all give what training computes."""
        device = self._model.device
        ids = torch.arange(self._vocabulary // 4, self._vocabulary // 4 + 11, device=device) % self._vocabulary
        results = []
        for decoder in (CachingDecoder(self._model), RecomputingDecoder(self._causal)):
            logits = [decoder.start([ids[:5], ids[5:7]])]
            for rows, tokens in (([1, 0, 1], ids[7:10]), ([2], ids[10:])):
                decoder.select(torch.tensor(rows, device=device))
                logits.append(decoder.advance(tokens))
            results.append(torch.cat(logits).float())
        errors = (results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1).clamp_min(1e-20)
        # Rounding can send a token to another expert, so the worst is excused.
        if not errors.sort().values[-2] <= max(map(tolerance_of, self._model.parameters())):
            raise Unsupported("its cache changes its output")


def _without_idle(decoder: Decoder, rows: Tensor, tokens: Tensor, unfinished: set[int]) -> tuple[Tensor, Tensor]:
    """One row always stays: a rank that has finished still takes part in a sharded model's passes."""
    kept = [place for place, row in enumerate(rows.tolist()) if row in unfinished] or [0]
    if len(kept) > (1 - _IDLE_SHARE) * len(rows):
        return rows, tokens
    decoder.select(places := torch.tensor(kept, device=tokens.device))
    return rows[kept], tokens[places]
