"""Whisper: its loss, its decoding through transformers' `generate`, and the times of its words."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationMixin, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput

from lightning_llm.audio.batched_features import inside, masked, waveforms_of, whisper
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.languages import DETECT, Prompt
from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.modeling.lockstep import is_sharded
from lightning_llm.modeling.speech.listener import (
    Batch,
    Decoding,
    Heard,
    Listener,
    Pass,
    numpy_following_torch,
    timed_words,
)
from lightning_llm.modeling.state import quiet

# As in transformers' `pipeline`.
_BEAM_SIZE = 5


def window_of(extractor: Any) -> int:
    return Frontend().fbank.frames(extractor.n_samples)


class WhisperListener(Listener):
    model: Any

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, extractor: Any, prompt: Prompt) -> None:
        self.model, self._tokenizer, self._extractor, self._prompt = model, tokenizer, extractor, prompt
        self.window, self.longest_piece = window_of(extractor), extractor.n_samples / SAMPLE_RATE
        self.frontend = Frontend(max_clip_frames=self.window)
        self._seconds_a_state = self.longest_piece / model.config.max_source_positions

    def batch_of(self, clips: list[Samples], languages: Sequence[object]) -> dict[str, Any]:
        openings = [self._prompt.opening(self._prompt.language_of(stated)) for stated in languages]
        return super().batch_of(clips, languages) | {"txt": torch.tensor(openings)}

    def run(self, batch: Batch) -> Pass:
        inputs, labels = {"input_features": self.features(batch)}, batch["txt"]
        if not self.model.training and self._prompt.chosen is None:
            inputs, labels = self._with_languages(inputs, labels)
        with numpy_following_torch():
            output = self.model(**inputs, decoder_input_ids=self._started(labels[:, :-1].clamp(min=0)), use_cache=False)
        targets = labels.masked_fill(~inside(batch["txt_lengths"], labels.shape[1]), -100)
        losses = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        heard = partial(self._decode, output.encoder_last_hidden_state, labels, batch["waveform_lengths"])
        return Pass(losses.view_as(labels).sum(dim=1), batch["txt_lengths"], batch["txt_lengths"] < 0, heard)

    def hear(self, batch: Batch, decoding: Decoding) -> list[Heard]:
        inputs, openings = self._with_languages({"input_features": self.features(batch)}, batch["txt"])
        return self._decode(inputs["encoder_outputs"][0], openings, batch["waveform_lengths"], decoding)

    def features(self, batch: Batch) -> Tensor:
        waveforms = waveforms_of(batch, self.send)
        return masked(whisper(waveforms, self._extractor, self.send), batch).mT.to(self.weight.dtype)

    def _with_languages(self, inputs: dict[str, Any], labels: Tensor) -> tuple[dict[str, Any], Tensor]:
        """Detects the languages that are not given. The new inputs spare the encoder a second pass."""
        output = self.model(**inputs, decoder_input_ids=self._started(labels[:, :0]), use_cache=False)
        if self._prompt.languages:
            tokens = self.send(torch.tensor(list(self._prompt.languages.values())))
            labels = torch.where(labels == DETECT, tokens[output.logits[:, :, tokens].argmax(dim=2)], labels)
        return {"encoder_outputs": BaseModelOutput(output.encoder_last_hidden_state)}, labels

    def _started(self, labels: Tensor) -> Tensor:
        return F.pad(labels, (1, 0), value=self.model.config.decoder_start_token_id)

    def _decode(self, states: Any, labels: Tensor, samples: Tensor, decoding: Decoding) -> list[Heard]:
        opening = self._started(labels[:, : len(self._prompt.opening(None))])
        options = {"num_beams": decoding.beam_size or _BEAM_SIZE, "max_length": self._prompt.most_labels}
        options |= {"do_sample": False, "use_cache": True, "synced_gpus": is_sharded(self.model)}
        # Whisper's own `generate` adds only what long recordings need, and runs differently on each rank.
        with quiet():
            generated: Any = GenerationMixin.generate(
                self.model, encoder_outputs=BaseModelOutput(states), decoder_input_ids=opening, **options
            )
        # The special tokens and the timestamps all come after the end of text.
        texts = [[token for token in row if token < self._prompt.end] for row in generated.tolist()]
        heard = [Heard(" ".join(self._spell(ids).split())) for ids in texts]
        for row in (row for row, own in enumerate(heard) if decoding.times_words and own.text):
            times = self._times(states[row, None], opening[row].tolist(), texts[row], int(samples[row]))
            heard[row] = heard[row]._replace(words=timed_words(self._spell, texts[row], times))
        return heard

    def _spell(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _times(self, states: Any, opening: list[int], ids: list[int], samples: int) -> list[tuple[float, float]]:
        """Each token's start and end, from where the model's alignment heads look as it is predicted."""
        tokens = self.send(torch.tensor([[*opening, *ids]]))
        heard = max(round(samples / SAMPLE_RATE / self._seconds_a_state), 1)
        weights = self._attention(states, tokens)[:, len(opening) - 1 :, :heard].softmax(dim=2)
        spread, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
        half = self.model.config.median_filter_width // 2
        padded = F.pad((weights - mean) / spread.clamp(min=1e-12), (half, half), mode="replicate")
        smooth = padded.unfold(2, 2 * half + 1, 1).median(dim=3).values.mean(dim=0)
        starts = (warp(-smooth.double().cpu().numpy()) * self._seconds_a_state).tolist()
        return list(pairwise(starts))

    def _attention(self, states: Any, tokens: Tensor) -> Tensor:
        """[alignment heads, tokens, states] before the softmax. A fused kernel gives none, so it is computed anew."""
        layers, count = self.model.get_decoder().layers, self.model.config.decoder_attention_heads
        later = [(layer, head) for layer in range(len(layers) // 2, len(layers)) for head in range(count)]
        heads = getattr(self.model.generation_config, "alignment_heads", None) or later
        seen: dict[Any, Tensor] = {}
        with ExitStack() as hooks:
            for attention in {layers[layer].encoder_attn for layer, _ in heads}:
                for part in (attention.q_proj, attention.k_proj):
                    hooks.enter_context(part.register_forward_hook(lambda own, _, out: seen.__setitem__(own, out)))
            self.model(encoder_outputs=BaseModelOutput(states), decoder_input_ids=tokens, use_cache=False)
        pairs = [
            [seen[part][0].float().chunk(count, dim=1)[head] for part in (attention.q_proj, attention.k_proj)]
            for attention, head in ((layers[layer].encoder_attn, head) for layer, head in heads)
        ]
        return torch.stack([queries @ keys.T / keys.shape[1] ** 0.5 for queries, keys in pairs])


def warp(costs: NDArray[np.float64]) -> NDArray[np.int64]:
    """Dynamic time warping: the column at which the cheapest path from corner to corner enters each row."""
    rows, columns = costs.shape
    above, entries, is_diagonal = np.append(0, np.full(columns - 1, np.inf)), [], []
    for row, own in enumerate(costs):
        diagonal = np.append(np.inf, above[:-1] if row else np.full(columns - 1, np.inf))
        sums = own.cumsum()
        entering = np.minimum(above, diagonal) - (sums - own)
        best = np.minimum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering == best, np.arange(columns), 0)))
        is_diagonal.append(diagonal < above)
        above = sums + best
    starts, column = np.zeros(rows, np.int64), columns - 1
    for row in reversed(range(rows)):
        starts[row] = entries[row][column]
        column = starts[row] - is_diagonal[row][starts[row]]
    return starts
