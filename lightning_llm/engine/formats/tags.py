"""A CSV file beside a data file, without a header, whose row i holds the tag of record i in its first column."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llm.engine.formats import read_text
from lightning_llm.engine.formats.records import Malformed, Reader, Record
from lightning_llm.errors import UserError


class Tagged(NamedTuple):
    record: Any
    tag: str
    """Empty for a blank row, and if the file does not exist."""
    file: str


class TaggedReader:
    """A record's number is known only from the file's start, so no shard can be read alone."""

    seekable = False

    def __init__(self, reader: Reader, name: str, tags: Path) -> None:
        self._reader, self._name, self._path = reader, name, tags

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        tags = self._tags() if self._path.exists() else None
        for number, record in enumerate(self._reader.records(count)):
            if only in (None, record.shard):
                tagged = Tagged(record.value, tags[number] if tags else "", str(self._path))
                yield record if isinstance(record.value, Malformed) else record._replace(value=tagged)

    def _tags(self) -> list[str]:
        """Counted before any record is given out, since one missing row would shift all the images after it."""
        try:
            tags = [row[0].strip() if row else "" for row in csv.reader(io.StringIO(read_text(self._path), None))]
        except csv.Error as error:
            raise UserError(f"{self._path} is not a CSV file: {error}.") from error
        records = sum(1 for _ in self._reader.records())
        if len(tags) < records or any(tags[records:]):
            raise UserError(
                f"{self._path} has {len(tags):,} rows, but {self._name} has {records:,} records. It needs one row "
                "for each, an empty one for a record without an image, and no header."
            )
        return tags
