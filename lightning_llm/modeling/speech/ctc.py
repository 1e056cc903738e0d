"""CTC's loss, its decoding and the times of its words, for any model that gives logits for each stretch of a clip."""

from abc import abstractmethod
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import forced_align, merge_tokens

from lightning_llm.modeling.speech.listener import Batch, Decoding, Heard, Listener, Pass, timed_words

# A class that is this much less likely than an output's best, in nats, begins no new prefix.
_HOPELESS = 12.0


class CTCListener(Listener):
    blank: int
    seconds_an_output: float

    @abstractmethod
    def logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """[clips, outputs, classes], and the outputs of each clip."""

    @abstractmethod
    def spell(self, ids: list[int]) -> str: ...

    def run(self, batch: Batch) -> Pass:
        logits, lengths = self.logits(batch)
        losses, fits = ctc_loss(logits, lengths, batch["txt"], batch["txt_lengths"], self.blank)
        return Pass(losses, batch["txt_lengths"] * fits, ~fits, partial(self._decode, logits, lengths))

    def hear(self, batch: Batch, decoding: Decoding) -> list[Heard]:
        return self._decode(*self.logits(batch), decoding)

    def _decode(self, logits: Tensor, lengths: Tensor, decoding: Decoding) -> list[Heard]:
        if (decoding.beam_size or 1) == 1 and not decoding.times_words:
            return [Heard(" ".join(self.spell(ids).split())) for ids in best_paths(logits, lengths, self.blank)]
        clips = zip(logits.detach().float().log_softmax(dim=-1).cpu(), lengths.tolist(), strict=True)
        return [self._heard(scores[:length], decoding) for scores, length in clips]

    def _heard(self, scores: Tensor, decoding: Decoding) -> Heard:
        if (size := decoding.beam_size or 1) > 1:
            ids = beam_search(scores, self.blank, size)
        else:
            (ids,) = best_paths(scores[None], torch.tensor([len(scores)]), self.blank)
        text = " ".join(self.spell(ids).split())
        if not decoding.times_words or not text:
            return Heard(text)
        (path,), (certainty,) = forced_align(scores[None], torch.tensor([ids]), blank=self.blank)
        spans, step = merge_tokens(path, certainty, self.blank), self.seconds_an_output
        return Heard(text, timed_words(self.spell, ids, [(span.start * step, span.end * step) for span in spans]))


def ctc_loss(
    logits: Tensor, lengths: Tensor, labels: Tensor, label_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """Each clip's loss, and whether it has outputs enough to spell its labels. One that has not gets a loss of zero.

    torch's `zero_infinity` would give the same loss, but hide which clips those are.
    """
    inside = torch.arange(1, labels.shape[1], device=labels.device) < label_lengths[:, None]
    repeats = ((labels[:, 1:] == labels[:, :-1]) & inside).sum(dim=1)
    fits = label_lengths + repeats <= lengths
    log_probabilities = logits.float().log_softmax(dim=-1).transpose(0, 1)
    losses = F.ctc_loss(log_probabilities, labels, lengths, label_lengths * fits, blank, reduction="none")
    return losses * (fits & (label_lengths > 0)), fits


def best_paths(logits: Tensor, lengths: Tensor, blank: int) -> list[list[int]]:
    """The likeliest class of each output, with repeats merged and blanks removed."""
    best = logits.argmax(dim=-1).cpu()
    merged = (row[:length].unique_consecutive() for row, length in zip(best, lengths.tolist(), strict=True))
    return [row[row != blank].tolist() for row in merged]


def beam_search(scores: Tensor, blank: int, size: int) -> list[int]:
    """The likeliest labels, summed over their paths, from one clip's log-probabilities [outputs, classes].

    Each prefix has two probabilities: of its paths that end in a blank, and of those that end in its last label.
    """
    beams: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    tops, classes = scores.topk(min(size + 1, scores.shape[1]))
    hopeful = (tops > tops[:, :1] - _HOPELESS) & (classes != blank)
    for chances, best, wanted in zip(scores.double().exp().numpy(), classes.numpy(), hopeful.numpy(), strict=True):
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (closed, open_) in beams.items():
            grown[prefix][0] += (closed + open_) * chances[blank]
            grown[prefix][1] += open_ * chances[prefix[-1]] if prefix else 0
            for label in best[wanted].tolist():
                # A label follows itself only across a blank.
                grown[(*prefix, label)][1] += (closed + open_ * (prefix[-1:] != (label,))) * chances[label]
        kept = sorted(grown.items(), key=lambda beam: -sum(beam[1]))[:size]
        beams = {prefix: np.divide(own, sum(kept[0][1])).tolist() for prefix, own in kept}
    return list(next(iter(beams)))
