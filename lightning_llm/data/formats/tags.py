"""A CSV file beside a data file, without a header, whose row i holds the tag of record i in its first column."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llm.data.formats.lines import whole_text
from lightning_llm.data.formats.records import Malformed, Reader, ReadOptions, Record
from lightning_llm.data.formats.stored import StoredFile
from lightning_llm.errors import UserError

_SAMPLED_ROWS = 100
_EXCEL_HINT = re.compile(r'\A"?sep=.?"?\n')


class Tagged(NamedTuple):
    record: Any
    tag: str | None
    """The row's first cell. None if the CSV file does not exist, as beside a source of text alone."""
    file: str


class TaggedReader:
    """A record's number is known only from the file's start, so no shard can be read alone."""

    seekable = False

    def __init__(self, reader: Reader, name: str, tags: Path, encoding: str | None = None) -> None:
        self._reader, self._name, self._path, self._encoding = reader, name, tags, encoding

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        tags = self._tags() if self._path.exists() else None
        for number, record in enumerate(self._reader.records(count)):
            if only in (None, record.shard):
                tagged = Tagged(record.value, tags[number] if tags else None, str(self._path))
                yield record if isinstance(record.value, Malformed) else record._replace(value=tagged)

    def _tags(self) -> list[str]:
        """All tags. They are counted first, since one missing row would shift all the images after it."""
        stored = StoredFile(self._path, str(self._path), ReadOptions(self._encoding))
        text = _EXCEL_HINT.sub("", whole_text(stored))
        try:
            tags = [row[0].strip() if row else "" for row in _rows(text, _delimiter_of(text))]
        except csv.Error as error:
            raise stored.fault(f"is not a CSV file: {error}.") from error
        records = sum(1 for _ in self._reader.records())
        if len(tags) < records or any(tags[records:]):
            raise UserError(
                f"{self._path} has {len(tags):,} rows, but {self._name} has {records:,} records. It needs one row "
                "for each, an empty one for a record without an image, and no header."
            )
        return tags


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _delimiter_of(text: str) -> str:
    """The one that ends the first cell soonest. Any but a comma must be in most rows, or it is part of a name."""
    lengths = {}
    for delimiter in ",\t;|":
        rows = list(islice(filter(None, _rows(text, delimiter)), _SAMPLED_ROWS))
        if delimiter == "," or 2 * sum(len(row) > 1 for row in rows) > len(rows):
            lengths[delimiter] = [len(row[0]) for row in rows]
    return min(lengths, key=lengths.__getitem__)
