"""What libsndfile does not tell about a file: that it is cut short, or that it is several files end to end.

It reads the first as far as it goes, and of the second only the first file, both without an error.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from lightning_llm.audio import mp3

# A program that streams a file writes a huge length for "unknown", and each has its own.
_UNKNOWN_SIZE = 10**9
# Some programs give the size of the whole file as that of its samples.
_HEADER_SIZE = 64
_OGG_HEADER, _OGG_FIRST, _OGG_LAST = 27, 2, 4
_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_NOT_SAMPLES = re.compile(rb"[\x00 ]?(?:ID3|TAG|APETAGEX|\x00*\Z)")
_CHUNK = re.compile(rb"[\x00 ]?[\w ]{4}")


class CutShort(Exception):
    """A file ends before its audio does. The message gives the evidence."""


class Part(NamedTuple):
    """A file that libsndfile reads to its end."""

    audio: str | bytes
    frames: int | None = None
    """The length in samples, where the part's own header does not state it."""


def parts_of(content: Any) -> list[Part]:
    """The files within a file's bytes or memory map. Empty if libsndfile reads all of the content as it is."""
    if content[:4] in (b"RIFF", b"RIFX") and content[8:12] == b"WAVE":
        return _wav_parts(content)
    if content[:4] == b"OggS":
        return _cut_at(content, list(_ogg_starts(content)))
    if content[:7] == b"NIST_1A":
        return _require_whole_sphere(content)
    first = mp3.after_tag(content, 0)
    if content[first : first + 4] == b"fLaC":
        return _cut_at(content, [found.start() for found in _FLAC_START.finditer(content, first)])
    # Padding or a second tag may follow a tag.
    is_mp3 = mp3.frame_at(content, first) or (first and content[first : first + 1] in (b"\0", b"I"))
    if not is_mp3 or mp3.is_as_long_as_stated(content, first):
        return []
    streams = mp3.streams_in(content)
    if any(stream.stop > len(content) for stream in streams):
        raise CutShort("it ends in the middle of a frame")
    return [Part(content[s.start : s.stop], s.samples) for s in streams]


def require_stated_size(log: str) -> None:
    """Refuse an RF64, Wave64, AIFF or AU file that libsndfile's log shows to be shorter than its header says."""
    for stated, found in re.findall(r"(?:SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", log):
        _require_size(int(stated), int(found))


def _require_size(stated: int, found: int) -> None:
    if found + _HEADER_SIZE < stated < _UNKNOWN_SIZE:
        raise CutShort(f"it has {found:,} of the {stated:,} bytes that its header states")


def _cut_at(content: Any, starts: list[int]) -> list[Part]:
    return [Part(content[start:stop]) for start, stop in pairwise([*starts, None])] if len(starts) > 1 else []


def _wav_parts(content: Any) -> list[Part]:
    order: Literal["little", "big"] = "little" if content[:4] == b"RIFF" else "big"
    starts, place = [0], 12
    while place + 8 <= len(content):
        name, size = content[place : place + 4], int.from_bytes(content[place + 4 : place + 8], order)
        if name == content[:4]:
            starts, place = [*starts, place], place + 12
            continue
        if name == b"data":
            _require_size(size, len(content) - place - 8)
            if len(starts) == 1 and _are_samples(content, place + 8 + size, order):
                # A recorder that is killed leaves the size that it last wrote. The largest stands for "all of it".
                return [Part(content[: place + 4] + b"\xff" * 4 + content[place + 8 :])]
        place += 8 + size + size % 2
    return _cut_at(content, starts)


def _are_samples(content: Any, place: int, order: Literal["little", "big"]) -> bool:
    """Whether what follows is more than a scrap, and neither a chunk, a tag nor padding."""
    if len(content) - place < 1024 or _NOT_SAMPLES.match(content, place):
        return False
    name = _CHUNK.match(content, place)
    return name is None or int.from_bytes(content[name.end() : name.end() + 4], order) > len(content)


def _ogg_starts(content: Any) -> Iterator[int]:
    """A stream's first and last page are marked, and another stream may follow."""
    place, flags = 0, _OGG_LAST
    while (place := content.find(b"OggS\0", place)) >= 0:
        header = content[place : place + _OGG_HEADER].ljust(_OGG_HEADER)
        if header[5] & _OGG_FIRST and not flags & _OGG_FIRST:
            if not flags & _OGG_LAST:
                break
            yield place
        flags, body = header[5], place + _OGG_HEADER + header[-1]
        if (place := body + sum(content[place + _OGG_HEADER : body])) > len(content):
            raise CutShort("it ends in the middle of a page")
        if not flags & _OGG_LAST and content[place : place + 4] != b"OggS":
            break
    if not flags & _OGG_LAST:
        raise CutShort("the page that ends its stream is missing")


def _require_whole_sphere(content: Any) -> list[Part]:
    numbers = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d+)", content[:1024])}
    stated = numbers.get(b"sample_count", 0) * numbers.get(b"channel_count", 1) * numbers.get(b"sample_n_bytes", 1)
    if b"embedded" not in content[:1024]:
        _require_size(stated, len(content) - 1024)
    return []
