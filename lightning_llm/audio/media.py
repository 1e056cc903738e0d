"""The audio of MP4 (m4a) and Matroska (webm) files, which libsndfile cannot read, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from lightning_llm.errors import import_extra

# A lossy decoder needs some audio before it gives the right samples.
_RUN_UP = 0.5
# Encoders differ on whether a stated length counts the silence that they add.
_SLACK = 0.25


class _Unreadable(soundfile.SoundFileError):  # type: ignore[misc]
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.error_string = cause


def container_of(head: bytes) -> str | None:
    """FFmpeg is told the format, since some of those that it would guess make it open other files."""
    return "mov" if head[4:8] == b"ftyp" else "matroska" if head.startswith(b"\x1a\x45\xdf\xa3") else None


class MediaReader:
    """The first audio stream of a file, with as much of a `WholeFileReader`'s interface as `AudioReader` uses."""

    subtype, extra_info, frames = "FLOAT", "", 2**62

    def __init__(self, file: BinaryIO, container: str) -> None:
        self.format, self._file, self._av = container, file, import_extra("av", "speech", "m4a and webm audio")
        with self._explained():
            self._container = self._av.open(file, format=container, metadata_errors="ignore")
            if not self._container.streams.audio:
                raise _Unreadable("it has no audio stream")
            self._stream = self._container.streams.audio[0]
            self._frames = self._container.decode(self._stream)
            if (first := next(self._frames, None)) is None:
                raise _Unreadable("its audio stream is empty")
        self.samplerate: int = first.sample_rate
        self.channels: int = first.layout.nb_channels
        self._began = first.time or 0.0
        self._as_floats = self._av.AudioResampler("flt", first.layout, first.sample_rate)
        self._ahead = self._samples(first)

    @property
    def stated_frames(self) -> int:
        """A little under the stated length. Beside video, that of the whole file says nothing about the audio."""
        stream, whole = self._stream, self._container.duration if len(self._container.streams) == 1 else 0
        seconds = stream.duration * stream.time_base if stream.duration else (whole or 0) / self._av.time_base
        return max(0, int((seconds - self._began - _SLACK) * self.samplerate))

    def seek(self, frame: int) -> None:
        """Only before the first read. Matroska keeps its times to the millisecond, so a place is that exact."""
        skipped = frame
        if (seconds := frame / self.samplerate - _RUN_UP) > 0:
            with self._explained():
                self._container.seek(int((self._began + seconds) / self._stream.time_base), stream=self._stream)
                self._frames, self._ahead = self._container.decode(self._stream), self._ahead[:0]
                if (found := next(self._frames, None)) is not None:
                    self._ahead = self._samples(found)
                    skipped -= round((found.time - self._began) * self.samplerate)
        while skipped > 0 and (read := len(self.floats(min(skipped, self.samplerate)))):
            skipped -= read

    def floats(self, frames: int) -> NDArray[np.float32]:
        blocks, held = [self._ahead], len(self._ahead)
        with self._explained():
            while held < frames and (frame := next(self._frames, None)) is not None:
                blocks.append(self._samples(frame))
                held += len(blocks[-1])
        samples = np.concatenate(blocks)
        self._ahead = samples[frames:]
        return samples[:frames, 0] if self.channels == 1 else samples[:frames]

    def close(self) -> None:
        self._container.close()
        self._file.close()

    def _samples(self, frame: Any) -> NDArray[np.float32]:
        blocks = [each.to_ndarray().reshape(-1, self.channels) for each in self._as_floats.resample(frame)]
        return np.concatenate([np.empty((0, self.channels), np.float32), *blocks])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._av.FFmpegError, ValueError, _Unreadable) as error:
            self._file.close()
            raise _Unreadable(getattr(error, "strerror", None) or str(error)) from error
