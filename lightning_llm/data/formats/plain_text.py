"""Plain text, read by document, paragraph or line."""

from collections.abc import Iterator

from lightning_llm.data.formats.lines import NOT_UTF8, TextFile
from lightning_llm.data.formats.records import Record, Shards
from lightning_llm.data.formats.stored import StoredFile

_Span = tuple[int, int, bytes | bytearray]
"""A record's shard, position and bytes."""


class TextReader:
    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._file = TextFile(stored)
        self.seekable = self._file.seekable

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        sample_by = self._stored.options.sample_by
        split = {"document": self._documents, "paragraph": self._paragraphs, "line": self._lines}[sample_by]
        for shard, position, data in split(Shards(count, only, self._file.size)):
            try:
                text = data.decode()
            except UnicodeDecodeError as error:
                if sample_by == "document":
                    raise self._file.wrong_encoding() from error
                yield Record(shard, position, NOT_UTF8)
                continue
            if text and not text.isspace():
                text = text.replace("\r\n", "\n").replace("\r", "\n")
                yield Record(shard, position, _tidy(text) if sample_by == "document" else text.removesuffix("\n"))

    def _lines(self, shards: Shards) -> Iterator[_Span]:
        return shards.select(self._file.lines(shards.start))

    def _documents(self, shards: Shards) -> Iterator[_Span]:
        current, first, document = -1, 0, bytearray()
        for shard, position, line in self._lines(shards):
            if shard != current:
                yield current, first, document
                current, first, document = shard, position, bytearray()
            document += line
            self._stored.check_record_size(len(document))
        yield current, first, document

    def _paragraphs(self, shards: Shards) -> Iterator[_Span]:
        """A paragraph goes with the blank line before it, so that a shard finds its first without looking back."""
        shard = 0 if shards.start == 0 < shards.stop else None
        first, paragraph = 0, bytearray()
        for offset, position, line in self._file.lines(shards.start):
            blank = line.isspace()
            if offset >= shards.stop and (blank or shard is None):
                break
            if blank:
                if shard is not None:
                    yield shard, first, paragraph
                shard, paragraph = shards.of(offset), bytearray()
            elif shard is not None:
                first = first if paragraph else position
                paragraph += line
                self._stored.check_record_size(len(paragraph))
        if shard is not None:
            yield shard, first, paragraph


def _tidy(document: str) -> str:
    """The document with one final line end and no empty line around it, whichever editor saved it."""
    is_tidy = document.endswith("\n") and not document.endswith("\n\n") and not document.startswith("\n")
    return document if is_tidy else document.strip("\n") + "\n"
