"""Reading the clips of a batch, which were checked when their shard was prepared, as fast as they can be."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from lightning_llm.audio.clips import FRAMES_WORTH_THREADS, StoredClip
from lightning_llm.audio.reading import SAMPLE_RATE, AudioReader, Samples, UnusableAudio, resampled
from lightning_llm.audio.vad import keep
from lightning_llm.data.threads import map_in_threads
from lightning_llm.errors import UserError, import_extra

_MOST_THREADS = 8
_FLAC_INFO = slice(8, 42)


def read_again(clips: Sequence[StoredClip], reader: type[AudioReader]) -> list[Samples]:
    """The samples that each keeps. It takes as many threads as torch does, which is one in a DataLoader's worker."""

    def read(some: Sequence[StoredClip]) -> list[Samples]:
        with reader() as opened:
            return [keep(_samples(clip, opened), clip.stretches) for clip in some]

    threads = min(torch.get_num_threads(), len(clips), _MOST_THREADS)
    if threads == 1 or clips[0].samples < FRAMES_WORTH_THREADS * SAMPLE_RATE // 100:
        return read(clips)
    shares = [clips[len(clips) * n // threads : len(clips) * (n + 1) // threads] for n in range(threads)]
    return list(chain.from_iterable(map_in_threads(read, shares, threads)))


def _samples(stored: StoredClip, reader: AudioReader) -> Samples:
    """Skipping a clip now would change the plan on this rank alone, so a file that changed stops the run."""
    audio, offset, duration, _ = stored.clip
    if not offset and duration is None and len(samples := _plain_flac(audio)) == stored.samples:
        return samples
    try:
        samples = reader.read(stored.clip, stored.samples / SAMPLE_RATE + 1)
    except UnusableAudio as fault:
        cause = fault.reason
    else:
        if len(samples) == stored.samples:
            return samples
        cause = "another length"
    raise UserError(f"{stored.name} changed while it was in use ({cause}). Put it back, or start a new run.")


def _plain_flac(audio: str | bytes) -> Samples:
    """FFmpeg takes a quarter less time than libsndfile for the same samples. Empty unless it is 16-bit mono FLAC."""
    av = import_extra("av", "speech", "Speech")
    with suppress(OSError, IndexError, av.FFmpegError):
        content = audio if isinstance(audio, bytes) else Path(audio).read_bytes() if audio.endswith(".flac") else b""
        # The header has 20 bits for the rate, and then the channels and the bits of a sample, each less one.
        rate, form = divmod(int.from_bytes(content[18:22]) >> 4, 1 << 8)
        if content.startswith(b"fLaC") and form == 15:
            decoder = av.CodecContext.create("flac", "r")
            decoder.thread_count, decoder.extradata = 1, content[_FLAC_INFO]
            frames = decoder.decode(av.Packet(content[_after_metadata(content) :]))
            blocks = [np.frombuffer(frame.planes[0], np.int16, frame.samples) for frame in frames]
            native = np.concatenate(blocks or [np.empty(0, np.int16)]) * np.float32(2**-15)
            return native if rate == SAMPLE_RATE else np.concatenate(list(resampled(iter([native]), rate)))
    return np.empty(0, np.float32)


def _after_metadata(flac: bytes) -> int:
    place, is_last = 4, False
    while not is_last:
        is_last, place = flac[place] >= 128, place + 4 + int.from_bytes(flac[place + 1 : place + 4])
    return place
