"""Any audio as mono float32 at 16 kHz. Lengths come from decoding, because headers and manifests lie about them."""

import io
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import soundfile
import soxr
import xxhash
from numpy.typing import NDArray

from lightning_llm.audio.decoder import Decoder, open_decoder
from lightning_llm.engine.formats import stand_in

SAMPLE_RATE = 16_000
Samples = NDArray[np.float32]
"""Full scale is 1."""

_SAMPLES_AT_ONCE = 1 << 19
_RATES = range(1_000, 1_000_000)
# Some programs write float files at the scale of 16-bit integers. Far beyond that, the bytes are not audio.
_LOUDEST = 1e6


class Clip(NamedTuple):
    """A file's path or its bytes, and the stretch of it that is meant, in seconds."""

    audio: str | bytes
    offset: float = 0.0
    duration: float | None = None


class Unusable(Exception):
    """A clip to skip. `reason` is a short, fixed label to count by."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason, self.detail = reason, detail


class AudioReader:
    """Keeps the last file open, since the clips of a long recording tend to follow one another."""

    def __init__(self) -> None:
        self._open: tuple[str | bytes, Decoder] | None = None

    def read(self, clip: Clip, max_seconds: float, hasher: xxhash.xxh3_128 | None = None) -> Samples:
        """Decoding stops at `max_seconds`, so a longer clip is refused in bounded time and memory.

        `hasher` is fed the samples before they are resampled, as resampling rounds differently on each processor.
        """
        try:
            decoder = self._decoder_at(clip)
            native = _mono_blocks(decoder, clip.duration, max_seconds)
            blocks = list(_resampled(native if hasher is None else _hashed(native, hasher), decoder.samplerate))
        except soundfile.SoundFileError as error:
            self.close()
            if found := stand_in(_head_of(clip.audio)):
                raise Unusable("corrupt audio", f"it is {found}") from error
            cause = getattr(error, "error_string", "").removeprefix("Error : ").rstrip(". ")
            raise Unusable("corrupt audio", f"{cause}. WAV, FLAC, MP3 and Ogg can be read") from error
        except OSError as error:
            raise Unusable("missing audio", error.strerror or "") from error
        if not any(map(len, blocks)):
            raise Unusable("empty audio")
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decoder_at(self, clip: Clip) -> Decoder:
        # A lossy decoder carries state over a seek, which would make a clip depend on the one read before it.
        fresh = self._open is None or self._open[0] != clip.audio or self._open[1].format not in ("WAV", "FLAC")
        if self._open is None or fresh:
            self.close()
            self._open = clip.audio, _open(clip.audio)
        decoder = self._open[1]
        if decoder.samplerate not in _RATES:
            raise Unusable("corrupt audio", f"its sample rate is {decoder.samplerate:,} Hz")
        start = round(clip.offset * decoder.samplerate)
        if start >= decoder.frames:
            raise Unusable("empty audio", f"offset {clip.offset:g} s is past its end" if start else "")
        if start or not fresh:
            decoder.seek(start)
        return decoder


def change_speed(samples: Samples, speed: float) -> Samples:
    """As if played `speed` times as fast: tempo and pitch change together."""
    return samples if speed == 1 else soxr.resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)


def _open(audio: str | bytes) -> Decoder:
    if isinstance(audio, bytes):
        size = len(audio)
    else:
        status = Path(audio).stat()
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise Unusable("missing audio", "not a file")
        size = status.st_size
    if size == 0:
        raise Unusable("empty audio")
    return open_decoder(audio)


def _head_of(audio: str | bytes) -> bytes:
    with suppress(OSError), io.BytesIO(audio) if isinstance(audio, bytes) else Path(audio).open("rb") as file:
        return file.read(1024)
    return b""


def _mono_blocks(decoder: Decoder, duration: float | None, max_seconds: float) -> Iterator[Samples]:
    most = round(max_seconds * decoder.samplerate)
    wanted = most + 1 if duration is None else min(round(duration * decoder.samplerate), most + 1)
    done = 0
    while size := min(wanted - done, _SAMPLES_AT_ONCE // decoder.channels, decoder.frames - done):
        block = decoder.floats(size)
        done += len(block)
        if done > most:
            raise Unusable("too long", f"more than {max_seconds:g} s")
        if decoder.subtype in ("FLOAT", "DOUBLE") and not np.abs(block).max(initial=0) < _LOUDEST:
            raise Unusable("corrupt audio", "its samples are not finite, or far beyond full scale")
        yield block if block.ndim == 1 else block @ np.full(decoder.channels, 1 / decoder.channels, np.float32)
        if len(block) < size:
            return


def _hashed(blocks: Iterator[Samples], hasher: xxhash.xxh3_128) -> Iterator[Samples]:
    for block in blocks:
        hasher.update(block.data)
        yield block


def _resampled(blocks: Iterator[Samples], rate: int) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
    else:
        stream = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        yield from map(stream.resample_chunk, blocks)
        yield stream.resample_chunk(np.empty(0, np.float32), last=True)
