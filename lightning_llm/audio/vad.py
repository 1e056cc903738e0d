"""Where the speech is, by WebRTC's voice activity detector."""

import math
from collections.abc import Iterator

import numpy as np
import webrtcvad
from numpy.typing import NDArray

from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.data.hashing import Ints

_AGGRESSIVENESS = 3
_FRAME = SAMPLE_RATE * 30 // 1000
_MARGIN = SAMPLE_RATE * 100 // 1000
_PAUSE_TO_CUT_AT = 0.2
# Dither leaves silence one step of 16-bit audio either way, and resampling can double that.
_SILENCE = 5 / 32768


def is_silent(samples: Samples) -> bool:
    return bool(samples.max() - samples.min() <= _SILENCE)


def find_speech(samples: Samples, max_pause: float | None = None) -> Ints:
    """[stretches, 2]: from the first speech to the last, less the pauses over `max_pause` seconds, with margins."""
    return _stretches(_is_speech(samples), len(samples), max_pause)


def keep(samples: Samples, stretches: Ints) -> Samples:
    parts = [samples[start:stop] for start, stop in stretches.tolist()]
    return parts[0] if len(parts) == 1 else np.concatenate([samples[:0], *parts])


def cut_at_pauses(samples: Samples, longest: int) -> list[tuple[int, int]]:
    """The speech as pieces of at most `longest` samples. Speech with no pause is cut where it is quietest."""
    stretches = _stretches(_is_speech(samples), len(samples), _PAUSE_TO_CUT_AT).tolist()
    return [piece for start, stop in stretches for piece in _shortened(samples, start, stop, longest)]


def _is_speech(samples: Samples) -> NDArray[np.bool_]:
    # A detector adapts as it runs, so one that has heard another clip would judge this one differently.
    detector = webrtcvad.Vad(_AGGRESSIVENESS)
    scaled = samples[: len(samples) // _FRAME * _FRAME] * np.float32(32768)
    frames = np.rint(scaled.clip(-32768, 32767, out=scaled), out=scaled).astype(np.int16).reshape(-1, _FRAME)
    return np.array([detector.is_speech(frame.tobytes(), SAMPLE_RATE) for frame in frames], dtype=bool)


def _stretches(is_speech: NDArray[np.bool_], length: int, max_pause: float | None) -> Ints:
    starts = np.flatnonzero(is_speech) * _FRAME
    if len(starts) == 0:
        return np.empty((0, 2), np.int64)
    # A pause that the margins cover whole has nothing to remove.
    longest = math.inf if max_pause is None else max(max_pause * SAMPLE_RATE, 2 * _MARGIN)
    pauses = np.flatnonzero(np.diff(starts) - _FRAME > longest)
    first, last = starts[np.append(0, pauses + 1)], starts[np.append(pauses, -1)]
    return np.stack([first - _MARGIN, last + _FRAME + _MARGIN], axis=1).clip(0, length)


def _shortened(samples: Samples, start: int, stop: int, longest: int) -> Iterator[tuple[int, int]]:
    while stop - start > longest:
        # No cut leaves a scrap on either side.
        earliest, latest = start + longest // 4, min(start + longest, stop - longest // 4)
        frames = samples[earliest : latest - (latest - earliest) % _FRAME].reshape(-1, _FRAME)
        cut = earliest + int(np.square(frames).sum(axis=1).argmin()) * _FRAME + _FRAME // 2 if len(frames) else latest
        yield start, cut
        start = cut
    yield start, stop
