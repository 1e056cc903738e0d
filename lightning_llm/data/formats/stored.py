"""A file's bytes, decompressed, with the faults that spoil a file of any format."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from xopen import xopen

from lightning_llm.data.formats.records import ReadOptions
from lightning_llm.errors import UserError

CHUNK = 1 << 20

_MAGIC: dict[Literal["gz", "zst"], bytes] = {"gz": b"\x1f\x8b", "zst": b"\x28\xb5\x2f\xfd"}
_NAMES = {"gz": "gzip", "zst": "zstd"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# S3 and its like answer with XML whose root is Error.
_HTML_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+"
    rb"<(!doctype\s+html|html|head|error)[\s>]",
    re.IGNORECASE | re.DOTALL,
)


class StoredFile:
    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        self.path = path
        self.name = name
        self.options = options
        try:
            with path.open("rb") as file:
                head = file.read(1024)
        except OSError as error:
            raise self.fault(f"cannot be read: {error.strerror}.") from error
        if found := stand_in(head):
            raise self.fault(f"is {found}.")
        by_content = [kind for kind, magic in _MAGIC.items() if head.startswith(magic)]
        by_name = [kind for kind in _MAGIC if name.lower().endswith(f".{kind}")]
        self.compression = next(iter(by_content + by_name), None)
        if self.compression and not head:
            raise self.damaged(_NAMES[self.compression], "it is empty")

    def size(self) -> int:
        """The number of bytes after decompression."""
        return sum(map(len, self.chunks())) if self.compression else self.path.stat().st_size

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """The decompressed bytes. Only a file without compression can be read from a `start` above zero."""
        with self.open() as file:
            if start:
                file.seek(start)
                # A small shard needs no more than the first few.
                yield from filter(None, (file.read(max(CHUNK // part, 1)) for part in (64, 32, 16, 8, 4, 2)))
            yield from iter(lambda: file.read(CHUNK), b"")

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Decompressed(self)) if self.compression else self.path.open("rb")

    def fault(self, cause: str) -> UserError:
        return UserError(f"{self.name} {cause}")

    def damaged(self, kind: str, detail: object) -> UserError:
        # A library's message can quote the file, escape codes included.
        printable = "".join(filter(str.isprintable, str(detail).partition("\n")[0][:200])).rstrip(".")
        return self.fault(f"is a cut or corrupt {kind} file ({printable}). Download or write it again.")

    def check_record_size(self, size: int) -> None:
        if size > (limit := self.options.max_record_size):
            raise self.fault(f"has a record of more than {limit:,} bytes. If that is meant, raise max_record_size.")

    def check_expansion(self, expanded: int, stored: int) -> None:
        if expanded > max(CHUNK, (limit := self.options.max_compression_ratio) * stored):
            raise self.fault(
                f"expands to more than {limit:,} times its size. If that is meant, raise max_compression_ratio."
            )


def stand_in(head: bytes) -> str | None:
    """If `head` starts what a failed download leaves in place of the data: what that is, and the way out."""
    if head.startswith(_LFS_POINTER):
        return "a Git LFS pointer, not the data. Fetch the data with git lfs pull"
    if _HTML_PAGE.match(head):
        return "an HTML page, not the data. Check the address, and download the raw file"
    return None


class _ShortReads(io.FileIO):
    """Keeps a decompressor from reading far ahead, so that `tell` says how much of the file it has used."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[:4096])


class _Decompressed(io.RawIOBase):
    """A compressed file's content, which stops with a `UserError` at damage or at `max_compression_ratio`."""

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._file = _ShortReads(stored.path)
        self._content = xopen(self._file, "rb", threads=0, format=stored.compression)
        self._expanded = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._expanded

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = self._content.read(min(len(buffer), CHUNK))
        except Exception as error:  # Each of xopen's backends has exception types of its own.
            raise self._stored.damaged(_NAMES[str(self._stored.compression)], error) from error
        self._expanded += len(data)
        self._stored.check_expansion(self._expanded, self._file.tell())
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
