"""A file's bytes, decompressed, with the faults that spoil a file of any format."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lightning_llm.data.formats.records import ReadOptions
from lightning_llm.errors import UserError

CHUNK = 1 << 20

_MAGIC = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_SUFFIX = {"gzip": ".gz", "zstd": ".zst"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# S3 and its like answer with XML whose root is Error.
_HTML_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+"
    rb"<(!doctype\s+html|html|head|error)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
# A decompressor decodes all that it is fed, and a kilobyte of zstd can stand for 32 MB.
_FEED = 1024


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
        by_name = [kind for kind, suffix in _SUFFIX.items() if name.lower().endswith(suffix)]
        self.compression = next(iter(by_content + by_name), None)

    def size(self) -> int:
        """After decompression."""
        return sum(map(len, self.chunks())) if self.compression else self.path.stat().st_size

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """The decompressed bytes. Only a file without compression can be read from a `start` above zero."""
        with self.path.open("rb") as file:
            if self.compression is None:
                file.seek(start)
                yield from iter(lambda: file.read(CHUNK), b"")
                return
            size = 0
            for chunk in self._decompress(file, self.compression):
                size += len(chunk)
                self.check_expansion(size, file.tell())
                yield chunk

    def open(self) -> BinaryIO:
        return io.BufferedReader(_ChunkStream(self.chunks())) if self.compression else self.path.open("rb")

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

    def _decompress(self, file: BinaryIO, compression: str) -> Iterator[bytes]:
        """Frame by frame: the libraries' file objects hide how much they have used, and zstandard's misses a cut."""
        new_frame, codec_error = _codec(compression)
        frame, decoded = new_frame(), bytearray()
        while data := file.read(_FEED):
            # Zeros may pad the end of a frame.
            while data := data.lstrip(b"\0") if frame.eof else data:
                frame = new_frame() if frame.eof else frame
                try:
                    decoded += frame.decompress(data)
                except codec_error as error:
                    raise self.damaged(compression, error) from error
                data = frame.unused_data
            while len(decoded) >= CHUNK:
                yield bytes(decoded[:CHUNK])
                del decoded[:CHUNK]
        if not frame.eof:
            raise self.damaged(compression, "it ends early")
        if decoded:
            yield bytes(decoded)


def stand_in(head: bytes) -> str | None:
    """What a file that begins so is, and the way out, if a failed download has left it in place of the data."""
    if head.startswith(_LFS_POINTER):
        return "a Git LFS pointer, not the data. Fetch the data with git lfs pull"
    if _HTML_PAGE.match(head):
        return "an HTML page, not the data. Check the address, and download the raw file"
    return None


def _codec(compression: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes the decompressor of one frame, and the error that it raises."""
    if compression == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj, zstandard.ZstdError


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if size := self._current.readinto(buffer):
            return size
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)
