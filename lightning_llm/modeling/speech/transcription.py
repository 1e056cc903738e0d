"""Transcribing recordings of any length."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lightning_llm.audio.batches import pad_features
from lightning_llm.audio.features import Features
from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.audio.vad import cut_at_pauses, is_silent, keep
from lightning_llm.data.planning.bucketing import Buckets
from lightning_llm.modeling.speech.recogniser import Recogniser

LONGEST_RECORDING = 3 * 3600
"""The default limit on a recording, in seconds. It is held in memory whole, at 230 MB an hour."""
_LONGEST_PIECE = 20
_BATCH_FRAMES = 16_000


class Segment(NamedTuple):
    """A stretch of transcribed speech. Its times are in seconds from the start of the recording."""

    start: float
    end: float
    text: str


def transcribe(
    model: Recogniser, recordings: Sequence[Samples], max_seconds: float | None = None
) -> list[list[Segment]]:
    """Each recording's segments. One over `max_seconds` is cut at its pauses, into pieces no longer than that.

    The default is the longest clip that training allowed, or 20 seconds if that is less.
    """
    longest = round((max_seconds or min(_LONGEST_PIECE, model.frontend.max_seconds)) * SAMPLE_RATE)
    pieces = [(number, *piece) for number, one in enumerate(recordings) for piece in _pieces(model, one, longest)]
    segments: list[list[Segment]] = [[] for _ in recordings]
    for (number, start, stop, _), text in zip(pieces, _texts(model, [piece[-1] for piece in pieces]), strict=True):
        if text:
            segments[number].append(Segment(start / SAMPLE_RATE, stop / SAMPLE_RATE, text))
    return segments


def text_of(segments: Sequence[Segment]) -> str:
    return " ".join(segment.text for segment in segments)


def _pieces(model: Recogniser, samples: Samples, longest: int) -> Iterator[tuple[int, int, Features]]:
    """Each piece's start, stop and features. A short recording is trimmed just as it would be in training."""
    frontend = model.frontend
    if is_silent(samples):
        return
    if len(samples) <= longest:
        pieces = [frontend.stretches(samples)]
    else:
        pieces = [np.array([piece]) for piece in cut_at_pauses(samples, longest)]
    for stretches in pieces:
        if len(stretches) and len(features := frontend.fbank.compute(keep(samples, stretches))):
            yield int(stretches[0, 0]), int(stretches[-1, 1]), features


@torch.no_grad()
def _texts(model: Recogniser, clips: list[Features]) -> list[str]:
    lengths = np.array([len(features) for features in clips], np.int64)
    layout = Buckets(_BATCH_FRAMES, always_sort=True).pack(lengths, np.zeros_like(lengths), None)
    texts: dict[int, str] = {}
    was_training = model.training
    model.eval()
    for start, stop in pairwise(layout.edges):
        numbers = layout.order[start:stop].tolist()
        batch = pad_features([clips[number] for number in numbers], model.frontend.normalize)
        logits, outputs = model(batch["mel"].to(model.head.weight), batch["mel_lengths"].to(model.head.weight.device))
        texts.update(zip(numbers, model.decode(logits, outputs), strict=True))
    model.train(was_training)
    return [texts[number] for number in range(len(clips))]
