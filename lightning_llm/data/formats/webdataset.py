"""WebDataset's tar files, in which neighbouring members with one name and different extensions are one record.

Nothing is ever extracted, and links and devices are passed over, so a member's name is only a label.
"""

import itertools
import os
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from lightning_llm.data.formats.json_files import parse_value
from lightning_llm.data.formats.lines import NOT_UTF8, decode
from lightning_llm.data.formats.records import Malformed, Record, Shards
from lightning_llm.data.formats.stored import CHUNK, StoredFile

_BLOCK = tarfile.BLOCKSIZE
_PAX_PATH = re.compile(rb"(?:\A|\n)\d+ path=([^\n]*)\n")
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_PAPERWORK = ("readme", "license", "licence")


class _Member(NamedTuple):
    """A file in the archive. Its content is next to be read, until the following member is asked for."""

    key: str
    extension: str
    offset: int
    size: int


class TarReader:
    """A record has its name as `__key__`, a `.txt` member as `text`, the fields of a `.json` member, and the bytes of
    any other under its extension.
    """

    starts = 1

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self.seekable = stored.compression is None

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, self._stored.size)
        with self._stored.open() as file:
            samples = itertools.groupby(self._members(file), key=lambda member: member.key)
            for position, (_, members) in enumerate(samples, 1):
                first = next(members)
                if first.offset >= shards.stop:
                    return
                if first.offset >= shards.start:
                    yield Record(shards.of(first.offset), position, self._record(file, first, members))

    def _record(self, file: BinaryIO, first: _Member, others: Iterator[_Member]) -> dict[str, Any] | Malformed:
        parts, size = {}, 0
        for member in itertools.chain([first], others):
            self._stored.check_record_size(size := size + member.size)
            parts[member.extension] = self._read(file, member.size)
        try:
            as_utf8 = decode(parts.pop("json", b"{}"), self._stored).encode()
            text = {"text": decode(parts.pop("txt"), self._stored)} if "txt" in parts else {}
        except UnicodeError:
            return NOT_UTF8
        if isinstance(described := parse_value(as_utf8, self._stored.options.max_nesting), Malformed):
            return described._replace(detail=f"{first.key}.json: {described.detail}")
        fields = described if isinstance(described, dict) else {"json": described}
        return fields | parts | text | {"__key__": first.key}

    def _members(self, file: BinaryIO) -> Iterator[_Member]:
        """The archive's files. `tarfile.open` would take a cut or damaged header for the end, and keep each member."""
        long_name = None
        while (block := self._read(file, _BLOCK)).strip(b"\0"):
            try:
                header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            except (tarfile.HeaderError, ValueError) as error:
                raise self._stored.damaged("tar", error) from error
            if header.size < 0:
                raise self._stored.damaged("tar", "a member has a negative size")
            start = file.tell()
            if header.type in (tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE):
                self._stored.check_record_size(header.size)
                long_name = _name_in(self._read(file, header.size), header.type)
            else:
                folder, slash, base = (long_name or header.name).rpartition("/")
                stem, _, extension = base.partition(".")
                if header.type in _FILES and stem and extension and stem.lower() not in _PAPERWORK:
                    yield _Member(folder + slash + stem, extension.lower(), start - _BLOCK, header.size)
                long_name = None
            self._skip(file, start + header.size + -header.size % _BLOCK - file.tell())

    def _read(self, file: BinaryIO, size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise self._stored.damaged("tar", "it ends early")
        return data

    def _skip(self, file: BinaryIO, size: int) -> None:
        if self.seekable and size < 2**40:
            file.seek(size, os.SEEK_CUR)
        else:
            for start in range(0, size, CHUNK):
                self._read(file, min(CHUNK, size - start))


def _name_in(body: bytes, kind: bytes) -> str | None:
    """The long name that a GNU or a POSIX extension gives the next member."""
    if kind == tarfile.GNUTYPE_LONGNAME:
        return body.rstrip(b"\0").decode(errors="replace")
    found = _PAX_PATH.search(body)
    return found[1].decode(errors="replace") if found else None
