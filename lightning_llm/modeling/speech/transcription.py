"""Transcribing recordings of any length."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.audio.subtitles import Timed
from lightning_llm.audio.vad import cut_at_pauses, is_silent, keep
from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.bucketing import Buckets
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import is_recogniser
from lightning_llm.modeling.loading.source import ModelSource, export_in
from lightning_llm.modeling.speech.listener import Decoding, Heard, Listener
from lightning_llm.modeling.speech.pretrained import Pretrained
from lightning_llm.modeling.speech.recogniser import OwnListener, Recogniser
from lightning_llm.modeling.state import evaluating

LONGEST_RECORDING = 3 * 3600
"""The default limit on a recording, in seconds. It is held in memory whole, at 230 MB an hour."""
_BATCH_FRAMES = 16_000
# After a longer silence Whisper tends to end its text, and the speech that follows would be lost.
_LONGEST_GAP = SAMPLE_RATE // 2


class Segment(NamedTuple):
    """A stretch of transcribed speech. All times are in seconds from the start of the recording."""

    start: float
    end: float
    text: str
    words: Sequence[Timed] = ()


class _Piece(NamedTuple):
    recording: int
    stretches: Ints


def load_listener(given: str, encoder: nn.Module | None, language: str | None, device: str) -> Listener:
    """Of an export, an adapter, a finished run or a Hub name."""
    if is_recogniser(folder := expand_home(name := export_in(given))):
        if language is not None:
            raise UserError("language is set, but only Whisper takes one. Leave it out.")
        return OwnListener(Recogniser.load(folder, encoder).to(device))
    if (pretrained := Pretrained.read(name, {}, language)).tokenizer is None:
        raise UserError(f'"{name}" has no tokenizer, since it has never learnt to write. Fine-tune it first.')
    model: Any = ModelSource(name).build(pretrained.auto_class, None)
    return pretrained.listener(model.to(device), pretrained.tokenizer)


def transcribe(
    listener: Listener,
    recordings: Sequence[Samples],
    decoding: Decoding,
    max_seconds: float | None = None,
    languages: Sequence[object] | None = None,
) -> list[list[Segment]]:
    """Each recording's segments. One over `max_seconds` is cut at its pauses, into pieces no longer than that.

    The default is Whisper's 30 seconds. For CTC it is 20, or the longest clip that training allowed if that is less.
    """
    seconds = max_seconds or min(listener.longest_piece, listener.frontend.max_seconds)
    if listener.window and seconds > listener.longest_piece:
        raise UserError(
            f"max_seconds is {seconds:g}, but the model hears {listener.longest_piece:g} at most. Lower it."
        )
    longest = round(seconds * SAMPLE_RATE)
    pieces = [_Piece(n, own) for n, samples in enumerate(recordings) for own in _pieces(listener, samples, longest)]
    clips = [keep(recordings[piece.recording], piece.stretches) for piece in pieces]
    stated = [languages[piece.recording] if languages else None for piece in pieces]
    segments: list[list[Segment]] = [[] for _ in recordings]
    for (number, stretches), heard in zip(pieces, _hear(listener, clips, stated, decoding), strict=True):
        if heard.text:
            words = [Timed(_when(w.start, stretches), _when(w.end, stretches), w.text) for w in heard.words]
            start, end = (int(edge) / SAMPLE_RATE for edge in (stretches[0, 0], stretches[-1, 1]))
            segments[number].append(Segment(start, end, heard.text, words))
    return segments


def text_of(segments: Sequence[Segment]) -> str:
    return " ".join(segment.text for segment in segments)


def _pieces(listener: Listener, samples: Samples, longest: int) -> Iterator[Ints]:
    """The stretches of each piece. A short recording is trimmed just as it would be in training."""
    if is_silent(samples):
        return
    if len(samples) <= longest:
        pieces = [listener.frontend.stretches(samples)]
    else:
        spans = cut_at_pauses(samples, longest)
        pieces = [np.array([span]) for span in (_joined(spans, longest) if listener.joins_pieces else spans)]
    yield from (own for own in pieces if len(own) and listener.frontend.fbank.frames(int(np.diff(own).sum())))


def _joined(spans: list[tuple[int, int]], longest: int) -> list[tuple[int, int]]:
    joined = spans[:1]
    for start, stop in spans[1:]:
        if stop - joined[-1][0] <= longest and start - joined[-1][1] <= _LONGEST_GAP:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return joined


def _when(seconds: float, stretches: Ints) -> float:
    """From a time in a piece, whose pauses may have been removed, to that in its recording."""
    ends = np.diff(stretches).cumsum()
    sample = min(seconds * SAMPLE_RATE, ends[-1])
    own = int(ends.searchsorted(sample))
    return float(stretches[own, 1] - (ends[own] - sample)) / SAMPLE_RATE


@torch.no_grad()
def _hear(listener: Listener, clips: list[Samples], languages: list[object], decoding: Decoding) -> list[Heard]:
    lengths = np.array([listener.frontend.fbank.frames(len(samples)) for samples in clips], np.int64)
    layout = Buckets(_BATCH_FRAMES, always_sort=True, floor=listener.window).pack(lengths, np.zeros_like(lengths), None)
    heard: dict[int, Heard] = {}
    with evaluating(listener.model):
        for start, stop in pairwise(layout.edges):
            numbers = layout.order[start:stop].tolist()
            batch = listener.batch_of([clips[n] for n in numbers], [languages[n] for n in numbers])
            batch = {
                name: listener.send(value) if isinstance(value, Tensor) else value for name, value in batch.items()
            }
            heard.update(zip(numbers, listener.hear(batch, decoding), strict=True))
    return [heard[number] for number in range(len(clips))]
