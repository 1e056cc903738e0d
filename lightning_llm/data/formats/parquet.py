"""Parquet files, whose rows are dicts and whose shards are ranges of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_llm.data.formats.records import Malformed, Record, Row, Shards
from lightning_llm.data.formats.stored import CHUNK, StoredFile

_BATCH_BYTES = 8 * CHUNK
# Dictionary encoding hides the size of rows, so a batch stays short even where they seem tiny.
_BATCH_ROWS = 256


class ParquetReader:
    seekable = True

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._size = stored.path.stat().st_size
        with self._open() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            self._groups: list[tuple[int, int]] = [(group.num_rows, group.total_byte_size) for group in groups]
            self._length: int = file.metadata.num_rows
            wanted = stored.options.columns or ()
            self._columns = [name for name in file.schema_arrow.names if name.strip().lower() in wanted] or None
            texts = (field.name for field in file.schema_arrow if str(field.type).endswith("string"))
            self._unread = tuple(name for name in texts if self._columns and name not in self._columns)
        self.starts = len(self._groups)
        if self._length != sum(rows for rows, _ in self._groups):
            raise stored.damaged("Parquet", "its counts of rows disagree")
        stored.check_expansion(sum(size for _, size in self._groups), self._size)

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, lambda: self._length)
        expanded = 0
        for first, batch in self._batches(shards):
            if batch.nbytes > self._stored.options.max_record_size:
                self._stored.check_record_size(max(batch.slice(row, 1).nbytes for row in range(len(batch))))
            expanded += batch.nbytes
            self._stored.check_expansion(expanded, self._size)
            for index, row in enumerate(_rows(batch), first):
                yield Record(shards.of(index), index + 1, row if isinstance(row, Malformed) else Row(row, self._unread))

    def _batches(self, shards: Shards) -> Iterator[tuple[int, Any]]:
        """The wanted rows in batches, each with the index of its first row."""
        end = 0
        with self._open() as file:
            for group, (rows, size) in enumerate(self._groups):
                first, end = end, end + rows
                if max(first, shards.start) >= min(end, shards.stop):
                    continue
                batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))
                for batch in file.iter_batches(batch_rows, [group], self._columns, use_threads=False):
                    start, stop = max(first, shards.start), min(first + len(batch), shards.stop)
                    if start < stop:
                        yield start, batch.slice(start - first, stop - start)
                    first += len(batch)
                    if first >= shards.stop:
                        return
                if first != end:
                    raise self._stored.damaged("Parquet", f"row group {group} lacks some of its rows")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow
        from pyarrow.parquet import ParquetFile

        try:
            # With a buffer and no reading ahead, a huge row group is read a page at a time.
            with self._stored.path.open("rb") as source:
                yield ParquetFile(source, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self._stored.damaged("Parquet", error) from error


def _rows(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [Malformed("invalid UTF-8" if isinstance(error, UnicodeError) else "unreadable value")]
        return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
