"""CTC's loss and greedy decoding, and the counts behind error rates. The blank is the last class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor


def ctc_loss(logits: Tensor, lengths: Tensor, labels: Tensor, label_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each clip's loss, and whether it has outputs enough to spell its labels. One that has not gets a loss of zero.

    torch's `zero_infinity` would give the same loss, but hide which clips those are.
    """
    inside = torch.arange(1, labels.shape[1], device=labels.device) < label_lengths[:, None]
    repeats = ((labels[:, 1:] == labels[:, :-1]) & inside).sum(dim=1)
    fits = label_lengths + repeats <= lengths
    log_probabilities = logits.float().log_softmax(dim=-1).transpose(0, 1)
    blank = logits.shape[-1] - 1
    losses = F.ctc_loss(log_probabilities, labels, lengths, label_lengths * fits, blank, reduction="none")
    return losses * (fits & (label_lengths > 0)), fits


def best_paths(logits: Tensor, lengths: Tensor) -> list[list[int]]:
    """The likeliest class of each output, with repeats merged and blanks removed."""
    best = logits.argmax(dim=-1).cpu()
    merged = (row[:length].unique_consecutive() for row, length in zip(best, lengths.tolist(), strict=True))
    return [row[row != logits.shape[-1] - 1].tolist() for row in merged]


def error_counts(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, int]:
    """The sums from which the word and character error rates of a whole set follow. A space is a character."""
    pairs = list(zip(references, hypotheses, strict=True))
    return {
        "word_errors": sum(Levenshtein.distance(said.split(), heard.split()) for said, heard in pairs),
        "words": sum(len(said.split()) for said in references),
        "character_errors": sum(Levenshtein.distance(said, heard) for said, heard in pairs),
        "characters": sum(map(len, references)),
    }
