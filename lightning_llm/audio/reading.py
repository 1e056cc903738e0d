"""Any audio as mono float32 at 16 kHz. Lengths come from decoding, because headers and manifests lie about them."""

import io
import mmap
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import xxhash
from numpy.typing import NDArray

from lightning_llm.audio.containers import CutShort, Part, parts_of, require_stated_size
from lightning_llm.audio.decoder import Decoder, open_decoder
from lightning_llm.data.formats import stand_in

SAMPLE_RATE = 16_000
Samples = NDArray[np.float32]
"""Full scale is 1."""
Hasher = xxhash.xxh3_128 | None

_SAMPLES_AT_ONCE = 1 << 19
_RATES = range(1_000, 1_000_000)
# Some programs write float files at the scale of 16-bit integers. Far beyond that, the bytes are not audio.
_LOUDEST = 1e6
# Encoders of MP3 differ on whether the header is one of the frames that it counts.
_MISCOUNTED = 1152


class Clip(NamedTuple):
    """A file's path or its bytes, and the stretch of it that is meant, in seconds."""

    audio: str | bytes
    offset: float = 0.0
    duration: float | None = None
    channel: int | None = None
    """Without one, the channels are mixed."""


class UnusableAudio(Exception):
    """A clip to skip. `reason` is a short, fixed label to count by."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason, self.detail = reason, detail


class _PastTheEnd(UnusableAudio):
    """A clip starts after the end of its file, or of the first of several files that were joined."""


class _Decoded(NamedTuple):
    blocks: list[Samples]
    decoder: Decoder
    reached: int | None
    """The frame at which the file ended, if it did."""


class AudioReader(AbstractContextManager["AudioReader"]):
    """Keeps the last file open, since the clips of a long recording tend to follow one another."""

    def __init__(self) -> None:
        self._open: tuple[str | bytes, Decoder] | None = None

    def read(self, clip: Clip, max_seconds: float, hasher: Hasher = None) -> Samples:
        """Decoding stops at `max_seconds`, so a longer clip is refused in bounded time and memory.

        `hasher` is fed the samples before they are resampled, as resampling rounds differently on each processor.
        """
        try:
            _require_content(clip.audio)
            blocks = self.blocks(clip, max_seconds, hasher)
        except CutShort as cut:
            raise UnusableAudio("cut audio", str(cut)) from None
        except soundfile.SoundFileError as error:
            self.close()
            if found := stand_in(_head_of(clip.audio)):
                raise UnusableAudio("corrupt audio", f"it is {found}") from error
            cause = getattr(error, "error_string", "").removeprefix("Error : ").rstrip(". ")
            raise UnusableAudio("corrupt audio", f"{cause}. WAV, FLAC, MP3, Ogg, m4a and webm can be read") from error
        except OSError as error:
            raise UnusableAudio("missing audio", error.strerror or "") from error
        if not any(map(len, blocks)):
            raise UnusableAudio("empty audio")
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def open(self, audio: str | bytes) -> Decoder:
        return _checked(open_decoder(audio))

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def blocks(self, clip: Clip, max_seconds: float, hasher: Hasher) -> list[Samples]:
        """How a file ends matters only to a clip that reaches its end, so most stretches of a long one never look."""
        if clip.duration is not None:
            with suppress(soundfile.SoundFileError, _PastTheEnd):
                if (found := self.decode(clip, max_seconds, hasher)).reached is None:
                    return found.blocks
            self.close()
            if hasher is not None:
                hasher.reset()
        return list(self._through_parts(_parts(clip.audio), clip, max_seconds, hasher))

    def _through_parts(self, parts: list[Part], clip: Clip, max_seconds: float, hasher: Hasher) -> Iterator[Samples]:
        _, offset, duration, channel = clip
        seconds = 0.0
        for part in parts:
            if part is not parts[-1] and offset >= (length := _seconds_of(part)):
                offset -= length
                continue
            rest = Clip(part.audio, offset, duration and max(duration - seconds, 0), channel)
            blocks, decoder, reached = self.decode(rest, max_seconds, hasher)
            offset, seconds = 0.0, seconds + sum(map(len, blocks)) / SAMPLE_RATE
            if len(parts) > 1 and seconds > max_seconds:
                raise UnusableAudio("too long", f"more than {max_seconds:g} s")
            yield from blocks
            if reached is None:
                return
            if decoder.format not in ("WAV", "FLAC", "MP3", "OGG"):
                require_stated_size(decoder.extra_info)
            if reached + _MISCOUNTED < (stated := part.frames or decoder.stated_frames):
                raise CutShort(f"only {reached:,} of its {stated:,} samples can be read")

    def decode(self, clip: Clip, max_seconds: float, hasher: Hasher) -> _Decoded:
        """Decode a clip as far as libsndfile goes, which is to the end of the first of several joined files."""
        decoder = self._decoder_at(clip)
        sizes: list[int] = []
        native = _watched(_mono_blocks(decoder, clip, max_seconds), sizes, hasher)
        blocks, rate = list(resampled(native, decoder.samplerate)), decoder.samplerate
        is_full = clip.duration is not None and sum(sizes) >= round(clip.duration * rate)
        return _Decoded(blocks, decoder, None if is_full else round(clip.offset * rate) + sum(sizes))

    def _decoder_at(self, clip: Clip) -> Decoder:
        # A lossy decoder carries state over a seek, which would make a clip depend on the one read before it.
        fresh = self._open is None or self._open[0] != clip.audio or self._open[1].format not in ("WAV", "FLAC")
        if self._open is None or fresh:
            self.close()
            self._open = clip.audio, self.open(clip.audio)
        decoder = self._open[1]
        start = round(clip.offset * decoder.samplerate)
        if start >= decoder.frames:
            raise _PastTheEnd("empty audio", f"offset {clip.offset:g} s is past its end" if start else "")
        if start or not fresh:
            decoder.seek(start)
        return decoder


def change_speed(samples: Samples, speed: float) -> Samples:
    """The samples as if played `speed` times as fast: tempo and pitch change together."""
    return samples if speed == 1 else soxr.resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)


def _checked(decoder: Decoder) -> Decoder:
    if decoder.samplerate not in _RATES:
        decoder.close()
        raise UnusableAudio("corrupt audio", f"its sample rate is {decoder.samplerate:,} Hz")
    return decoder


def _parts(audio: str | bytes) -> list[Part]:
    if isinstance(audio, bytes):
        return parts_of(audio) or [Part(audio)]
    with io.FileIO(audio) as file:
        # The map goes with the last reference to it, which an error's traceback may hold.
        return parts_of(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) or [Part(audio)]


def _seconds_of(part: Part) -> float:
    with closing(_checked(open_decoder(part.audio))) as decoder:
        return float((part.frames or decoder.frames) / decoder.samplerate)


def _require_content(audio: str | bytes) -> None:
    if isinstance(audio, bytes):
        size = len(audio)
    else:
        status = Path(audio).stat()
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise UnusableAudio("missing audio", "not a file")
        size = status.st_size
    if size == 0:
        raise UnusableAudio("empty audio")


def _head_of(audio: str | bytes) -> bytes:
    with suppress(OSError), io.BytesIO(audio) if isinstance(audio, bytes) else Path(audio).open("rb") as file:
        return file.read(1024)
    return b""


def _mono_blocks(decoder: Decoder, clip: Clip, max_seconds: float) -> Iterator[Samples]:
    most, duration = round(max_seconds * decoder.samplerate), clip.duration
    shares = np.full(decoder.channels, 1 / decoder.channels, np.float32)
    if clip.channel is not None:
        if clip.channel >= decoder.channels:
            raise UnusableAudio("missing audio", f"it has no channel {clip.channel}")
        shares = (np.arange(decoder.channels) == clip.channel).astype(np.float32)
    wanted = most + 1 if duration is None else min(round(duration * decoder.samplerate), most + 1)
    done = 0
    while size := min(wanted - done, _SAMPLES_AT_ONCE // decoder.channels, decoder.frames - done):
        block = decoder.floats(size)
        done += len(block)
        if done > most:
            raise UnusableAudio("too long", f"more than {max_seconds:g} s")
        if decoder.subtype in ("FLOAT", "DOUBLE") and not np.abs(block).max(initial=0) < _LOUDEST:
            raise UnusableAudio("corrupt audio", "its samples are not finite, or far beyond full scale")
        yield block if block.ndim == 1 else block @ shares
        if len(block) < size:
            return


def _watched(blocks: Iterator[Samples], sizes: list[int], hasher: Hasher) -> Iterator[Samples]:
    for block in blocks:
        sizes.append(len(block))
        if hasher is not None:
            hasher.update(block.data)
        yield block


def resampled(blocks: Iterator[Samples], rate: int) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
    else:
        stream = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        yield from map(stream.resample_chunk, blocks)
        yield stream.resample_chunk(np.empty(0, np.float32), last=True)
