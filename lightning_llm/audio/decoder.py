"""Opening audio so that all of it can be read, whatever length its header claims."""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from lightning_llm.audio import mp3
from lightning_llm.audio.media import MediaReader, container_of

_HEADER = 4096
_ID3_HEADER = 10
_MP3_LENGTH_TAG = re.compile(rb"Xing|Info")
# The largest MP3 frame is at most this many times the size of the smallest.
_BITRATE_RANGE = 20
_UNKNOWN_LENGTH = 2**40


class WholeFileReader(soundfile.SoundFile):  # type: ignore[misc]
    """`frames` is only an upper bound."""

    @property
    def stated_frames(self) -> int:
        """The length in samples that the header states, or zero if it states none."""
        return 0 if isinstance(self.name, _Overstated) or self.frames > _UNKNOWN_LENGTH else int(self.frames)

    def seekable(self) -> bool:
        """Keep soundfile from seeking after each read, which is slow in FLAC and fails where no length is known."""
        return False

    def floats(self, frames: int) -> NDArray[np.float32]:
        """The next samples, at a full scale of 1. libsndfile's own conversion is a quarter of the time of FLAC."""
        if self.format != "FLAC":
            return np.asarray(self.read(frames, dtype="float32"))
        samples: NDArray[np.float32] = np.multiply(self.read(frames, dtype="int32"), 2.0**-31, dtype=np.float32)
        return samples


Decoder = WholeFileReader | MediaReader


def open_decoder(audio: str | bytes) -> Decoder:
    """A decoder of a path or of a file's bytes. The content decides the format, never the name."""
    try:
        return _open_sound_file(audio)
    except soundfile.SoundFileError:
        with _as_file(audio) as file:
            if (container := container_of(file.read(_HEADER))) is None:
                raise
    return MediaReader(_as_file(audio), container)


def _open_sound_file(audio: str | bytes) -> WholeFileReader:
    flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
    decoder = WholeFileReader(io.BytesIO(audio) if isinstance(audio, bytes) else os.open(audio, flags))
    if decoder.frames == 0 and decoder.format in ("WAV", "WAVEX"):
        # A program that streams a WAV file may leave its length at zero. The largest length stands for "all of it".
        decoder.close()
        return WholeFileReader(io.BytesIO(_content(audio).replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)))
    if decoder.format == "MP3" and not _states_its_length(audio):
        decoder.close()
        return WholeFileReader(_Overstated(_content(audio)))
    return decoder


class _Overstated(io.BytesIO):
    """libsndfile guesses an MP3's length from its first frame and the file's size, and reads no further than that."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._size = len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return super().seek(self._size * _BITRATE_RANGE + offset)
        return super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if self.tell() <= self._size:
            return super().readinto(buffer)
        # The decoder looks for a tag at what it takes for the end, and gives up seeking if that read fails.
        buffer[:] = bytes(len(buffer))
        return len(buffer)


def _states_its_length(audio: str | bytes) -> bool:
    with _as_file(audio) as file:
        file.seek(mp3.after_tag(file.read(_ID3_HEADER), 0))
        return _MP3_LENGTH_TAG.search(file.read(_HEADER)) is not None


def _content(audio: str | bytes) -> bytes:
    with _as_file(audio) as file:
        return file.read()


def _as_file(audio: str | bytes) -> BinaryIO:
    return io.BytesIO(audio) if isinstance(audio, bytes) else Path(audio).open("rb")
