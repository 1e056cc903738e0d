"""A text file as UTF-8 lines, whatever its encoding and its line ends."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import orjson
import webencodings

from lightning_llm.data.atomic import atomic
from lightning_llm.data.formats.records import Malformed
from lightning_llm.data.formats.stored import CHUNK, StoredFile
from lightning_llm.errors import UserError

Line = tuple[int, int, bytes]
"""A line's byte offset, its position as a record has it, and its bytes with the line end."""

NOT_UTF8 = Malformed("invalid UTF-8", "If the file is in another encoding, set encoding on the source.")

# Past this offset lines are not numbered, as a shard would have to read all that lies before it.
COUNTED_BYTES = 1_000_000_000


class TextFile:
    """Offsets count the bytes of the text as UTF-8, after any byte-order mark."""

    def __init__(self, stored: StoredFile) -> None:
        self.stored = stored
        first = next(stored.chunks(), b"")
        self._encoding = _encoding_of(first, stored)
        self._mark_size = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
        self.seekable = stored.compression is None and self._encoding == "utf-8"
        self._line_ends = [0]
        """The number of line ends before each chunk, as far as they have been counted."""
        self.head = next(self.chunks(), b"")
        if not _mostly_decodes(self.head):
            raise self.wrong_encoding()

    def size(self) -> int:
        return self.stored.size() - self._mark_size if self.seekable else sum(map(len, self.chunks()))

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """The text as UTF-8. Only a seekable file can be read from a `start` above zero."""
        if self.seekable:
            return self.stored.chunks(start + self._mark_size)
        chunks = self.stored.chunks() if self._encoding == "utf-8" else self._transcoded()
        return itertools.chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks)

    def lines(self, start: int = 0) -> Iterator[Line]:
        """The lines that begin at or after the offset `start`."""
        # The byte before `start` tells whether a line begins there.
        offset = start - 1 if start and self.seekable else 0
        lines = itertools.chain.from_iterable(self._line_batches(offset))
        return itertools.dropwhile(lambda line: line[0] < start, lines)

    def wrong_encoding(self) -> UserError:
        return self.stored.fault(
            f"is not {self._encoding} text. Set encoding on the source to the one it was saved in, "
            "such as gb18030, shift_jis, euc_kr, cp1252, utf-16-le or utf-32."
        )

    def _line_batches(self, offset: int) -> Iterator[Iterable[Line]]:
        number = 1 + self._line_ends_before(offset) if offset < COUNTED_BYTES else 0
        for block in self._whole_lines(offset):
            # Looking for one kind of line end is three times as fast.
            lines = block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block).readlines()
            if len(block) > self.stored.options.max_record_size:
                self.stored.check_record_size(max(map(len, lines)))
            offsets = list(itertools.accumulate(map(len, lines), initial=offset))
            positions: Iterable[int] = itertools.count(number)
            if offsets[-1] > COUNTED_BYTES:
                positions = [n if at < COUNTED_BYTES else -at for n, at in enumerate(offsets, number)]
            yield zip(offsets, positions, lines, strict=False)
            offset, number = offsets[-1], number + len(lines)

    def _whole_lines(self, offset: int) -> Iterator[bytes]:
        rest = bytearray()
        for chunk in self.chunks(offset):
            # A CR at the very end may be the first half of a CRLF.
            newline = chunk.rfind(b"\n")
            if end := 1 + max(newline, chunk.rfind(b"\r", newline + 1, -1)):
                yield b"".join((rest, memoryview(chunk)[:end]))
                rest.clear()
            rest += chunk[end:]
            self.stored.check_record_size(len(rest))
        yield bytes(rest)

    def _line_ends_before(self, offset: int) -> int:
        """The number of line ends before `offset`. A CRLF that is cut there is left for the reader to meet."""
        if not offset:
            return 0
        whole, rest = divmod(offset, CHUNK)
        with self.stored.open() as file:
            if len(self._line_ends) <= whole:
                self._count_lines(file, whole)
            return self._line_ends[whole] + self._line_ends_in(file, whole, rest)

    def _count_lines(self, file: BinaryIO, chunks: int) -> None:
        """Up to this many chunks. The counts are noted, or each shard would read all that lies before it."""
        note = self.stored.options.line_index
        if note is not None:
            with suppress(OSError, ValueError):
                self._line_ends = max(self._line_ends, orjson.loads(note.read_bytes()), key=len)
        missing = range(len(self._line_ends) - 1, chunks)
        for chunk in missing:
            self._line_ends.append(self._line_ends[-1] + self._line_ends_in(file, chunk, CHUNK))
        if note is not None and missing:
            with suppress(OSError), atomic(note) as partial:
                partial.write_bytes(orjson.dumps(self._line_ends))

    def _line_ends_in(self, file: BinaryIO, chunk: int, size: int) -> int:
        """In the first `size` bytes of a chunk. A CRLF counts where its LF lies."""
        file.seek(self._mark_size + chunk * CHUNK)
        data = file.read(size + 1)
        ends = int(np.count_nonzero(np.frombuffer(data, np.uint8)[:size] == ord("\n")))
        return ends + (data.count(b"\r", 0, size) - data.count(b"\r\n") if b"\r" in data else 0)

    def _transcoded(self) -> Iterator[bytes]:
        # A lone surrogate passes as invalid UTF-8, so that it spoils one record and not the file.
        errors = "surrogatepass" if self._encoding.startswith("utf-") else "strict"
        try:
            for text in codecs.iterdecode(self.stored.chunks(), self._encoding, errors):
                yield text.encode(errors="surrogatepass")
        except UnicodeError as error:
            raise self.wrong_encoding() from error


def decode(data: bytes, stored: StoredFile) -> str:
    """A whole text that is in memory, by the rules for a file."""
    text = data.decode(_encoding_of(data, stored)).removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def whole_text(stored: StoredFile) -> str:
    try:
        return decode(b"".join(stored.chunks()), stored)
    except UnicodeError as error:
        raise stored.fault("is not UTF-8 text. Save it as UTF-8.") from error


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _encoding_of(start: bytes, stored: StoredFile) -> str:
    """The encoding that a byte-order mark at `start` names, else the source's, else UTF-8."""
    name = stored.options.encoding or "utf-8"
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise stored.fault(f'cannot be read: encoding "{name}" is not a text encoding that Python knows.') from error
    given = codecs.lookup(name)
    # webencodings knows no UTF-32, whose mark begins with that of UTF-16.
    mark = b"" if given.name.startswith("utf-32") else start[:3]
    _, found = webencodings.decode(mark, webencodings.Encoding(given.name, given))
    return str(found.codec_info.name.removesuffix("-sig"))


def _mostly_decodes(head: bytes) -> bool:
    """Whether a file's start is text with at most a few damaged lines, which are then skipped one by one."""
    # UTF-16 and UTF-32 decode as a narrower encoding without an error, but with NULs in each ASCII character.
    if head.count(0) > len(head) / 5 and b"\0" in head.rstrip(b"\0")[:64]:
        return False
    if len(head) > CHUNK // 2:
        head = head.rstrip(bytes(range(128, 256)))  # A chunk can end inside a character.
    if is_utf8(head):
        return True
    lines = head.splitlines()
    foreign = [line for line in lines if not line.isascii()]
    invalid = len(foreign) - sum(map(is_utf8, foreign))
    return 2 * invalid <= len(foreign) or (invalid <= 2 and 2 * invalid <= len(lines))
