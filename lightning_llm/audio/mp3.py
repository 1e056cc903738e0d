"""The frames of an MP3 file, as far as it takes to tell where one file ends and the next begins."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

_KILOBITS = {
    True: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    False: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_RATES = (44_100, 48_000, 32_000)
_DIVISOR_OF_VERSION = {3: 1, 2: 2, 0: 4}
_TAG = re.compile(rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", re.DOTALL)
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|" + _TAG.pattern, re.DOTALL)
_CLOSING_TAG_SIZE = 128
_FEWEST_FRAMES = 3


class Frame(NamedTuple):
    size: int
    samples: int
    kind: tuple[int, bool]
    """The sample rate, and whether it is mono."""
    side_size: int


@dataclass
class Mp3Stream:
    """The frames that were once one MP3 file. `stop` lies past the end of the content if the last frame is cut."""

    start: int
    stop: int
    first: Frame
    stated: int | None
    """The number of frames after the first, if the first is a header that states it."""
    frames: int = 0

    @property
    def samples(self) -> int | None:
        """The length in samples, or None where the header tells libsndfile the exact number."""
        return None if self.stated else self.frames * self.first.samples


def after_tag(content: Any, place: int) -> int:
    """The offset after the ID3 tag that begins at `place`, if one does. A tag's size has seven bits a byte."""
    tag = _TAG.match(content, place)
    return tag.end() + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[0][6:]))) if tag else place


def frame_at(content: Any, place: int) -> Frame | None:
    """The MPEG Layer III frame that begins at `place`, if one does."""
    bits = int.from_bytes(content[place : place + 4].ljust(4, b"\xff"))
    version, bitrate, rate = bits >> 19 & 3, bits >> 12 & 15, bits >> 10 & 3
    if bits & 0xFFE6_0000 != 0xFFE2_0000 or version == 1 or bitrate in (0, 15) or rate == 3:
        return None
    is_mpeg1, is_mono = version == 3, bits >> 6 & 3 == 3
    samples, hertz = 1152 if is_mpeg1 else 576, _RATES[rate] // _DIVISOR_OF_VERSION[version]
    size = samples * 125 * _KILOBITS[is_mpeg1][bitrate - 1] // hertz + (bits >> 9 & 1)
    return Frame(size, samples, (hertz, is_mono), (9, 17, 32)[is_mpeg1 + (not is_mono)])


def is_as_long_as_stated(content: Any, first: int) -> bool:
    frame = frame_at(content, first)
    return frame is not None and len(content) - first - _header(content, first, frame)[1] in (0, _CLOSING_TAG_SIZE)


def streams_in(content: Any) -> list[Mp3Stream]:
    """A new one begins at a header, after the frames that a header states, and where the format changes."""
    streams: list[Mp3Stream] = []
    place = 0
    while found := _FRAME_OR_TAG.search(content, place):
        place, last = found.start(), streams[-1] if streams else None
        frame = frame_at(content, place)
        # Among other bytes, four may look like a frame by chance. One that another follows is real.
        if frame is None or not ((last and last.stop == place) or frame_at(content, place + frame.size)):
            place = max(after_tag(content, place), place + 1)
            continue
        stated, _ = _header(content, place, frame)
        if last is None or stated or last.first.kind != frame.kind or (last.stated and last.frames > last.stated):
            streams.append(last := Mp3Stream(place, place, frame, stated))
        place = last.stop = place + frame.size
        last.frames += 1
    return [stream for stream in streams if stream.frames >= _FEWEST_FRAMES]


def _header(content: Any, place: int, frame: Frame) -> tuple[int | None, int]:
    """The frames and the bytes of the whole stream, if this frame is a Xing or Info header that states them."""
    fields = content[place + 4 + frame.side_size : place + 20 + frame.side_size].ljust(16, b"\0")
    if fields[:4] not in (b"Xing", b"Info") or not fields[7] & 1:
        return None, 0
    return int.from_bytes(fields[8:12]), int.from_bytes(fields[12:]) if fields[7] & 2 else 0
