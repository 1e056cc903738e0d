"""CSV and TSV as spreadsheets save them. The content decides the delimiter and which row is the header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lightning_llm.data.formats.lines import NOT_UTF8, Line, TextFile, is_utf8
from lightning_llm.data.formats.records import Malformed, Record, Shards
from lightning_llm.data.formats.stored import CHUNK, StoredFile

_DELIMITERS = ",\t;|"
_SAMPLED_LINES = 100
_EXCEL_HINT = re.compile(rb'"?sep=.?"?\s*\Z')


class _Header(NamedTuple):
    fit: tuple[int, ...]
    """How well the delimiter explains the first lines. More is better."""
    line: int
    delimiter: str
    names: list[str]


class DelimitedReader:
    """A record is a row as a dict of strings, by the header's names."""

    # A cell may hold line ends, so no line can be known to start a row without reading those before it.
    seekable = False

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._file = TextFile(stored)
        csv.field_size_limit(max(csv.field_size_limit(), CHUNK, min(stored.options.max_record_size, 2**31 - 1)))
        head = [b"" if _EXCEL_HINT.match(line) else line for line in self._file.head.splitlines()[:_SAMPLED_LINES]]
        headers = (_find_header(head, delimiter, stored.options.columns or ()) for delimiter in _DELIMITERS)
        _, self._header_line, self._delimiter, self._names = max(headers, key=lambda header: header.fit)

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        for shard, position, data in Shards(count, only, self._file.size).select(self._rows()):
            if (value := self._record(self._cells(data))) is not None:
                yield Record(shard, position, value)

    def _rows(self) -> Iterator[Line]:
        """The lines below the header, joined where a quoted cell spans several."""
        lines: Iterator[Line] = itertools.islice(self._file.lines(), self._header_line + 1, None)
        while line := next(lines, None):
            offset, position, data = line
            if _ends_inside_quotes(data):
                lines, ahead = itertools.tee(lines)
                if joined := self._joined(data, ahead):
                    lines, data = ahead, joined
                # An unused branch of a tee would keep every later line in memory.
                del ahead
            yield offset, position, data

    def _joined(self, first: bytes, ahead: Iterator[Line]) -> bytes | None:
        """`first` and the lines up to the one that closes its quote, if together they are one row of the table."""
        if _parse(first, self._delimiter) is not None:
            return None
        row, width = bytearray(first), len(self._names)
        for _, _, data in ahead:
            # In a TSV file that no program has quoted, each line is a row already.
            if self._delimiter == "\t" and row == first and first.count(b"\t") == data.count(b"\t") == width - 1 > 0:
                return None
            row += data
            self._stored.check_record_size(len(row))
            if _ends_inside_quotes(data):
                cells = _parse(bytes(row), self._delimiter) or []
                return bytes(row) if len(cells) >= width and self._is_whole(cells) else None
        return None

    def _cells(self, data: bytes) -> list[str] | Malformed:
        """Quotes that do not add up to a row are text, as in the TSV files that no program has quoted."""
        plain = _decoded(data).rstrip("\r\n").split(self._delimiter)
        cells = _parse(data, self._delimiter)
        if not is_utf8(data):
            return NOT_UTF8
        if cells is not None and self._is_whole(cells):
            return cells
        if len(self._names) == 1 and not data.startswith(b'"'):
            # One column does not show its delimiter, and a program quotes only for its own.
            return [self._delimiter.join(plain)]
        if self._is_whole(plain) and (self._delimiter == "\t" or not _ends_inside_quotes(data)):
            return plain
        if cells is None:
            return Malformed("broken quotes", "A cell opens a quote that does not close where the cell ends.")
        return Malformed("wrong number of cells", f"The row has {len(cells)}, and the header {len(self._names)}.")

    def _is_whole(self, cells: list[str]) -> bool:
        """A spreadsheet may add empty cells to the right of any row, and an empty row may have any number."""
        width = len(self._names)
        return not any(map(str.strip, cells[width if len(cells) >= width else 0 :]))

    def _record(self, row: list[str] | Malformed) -> dict[str, str] | Malformed | None:
        """A row by column name. None for an empty row, or for the header again, as where files were joined."""
        if isinstance(row, Malformed):
            return row
        stripped = [cell.strip().removeprefix("\ufeff") for cell in row[: len(self._names)]]
        if not any(stripped) or (stripped == self._names and len(stripped) > 1):
            return None
        cells = (cell.replace("\r\n", "\n").replace("\r", "\n") for cell in row)
        return {name: cell for name, cell in zip(self._names, cells, strict=False) if name}


def _find_header(lines: list[bytes], delimiter: str, wanted: tuple[str, ...]) -> _Header:
    """The first row that names the most `wanted` columns, else the first as full as most rows are: a title is not."""
    rows = [[cell.strip() for cell in _parse(line, delimiter) or []] for line in lines] or [[]]
    known = [len({cell.lower() for cell in row}.intersection(wanted)) for row in rows]
    # Read as a whole this time, or each line of a long cell would count as a row.
    widths = Counter(filter(None, map(_filled, csv.reader(map(_decoded, lines), delimiter=delimiter))))
    usual, agreeing = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    line = known.index(max(known)) if any(known) else _first_full_row(rows, usual)
    names = list(itertools.dropwhile(lambda name: not name, reversed(rows[line])))[::-1]
    return _Header((max(known), usual > 1 and not any(known), agreeing * (len(names) > 1)), line, delimiter, names)


def _first_full_row(rows: list[list[str]], usual: int) -> int:
    full = [number for number, row in enumerate(rows) if _filled(row) + _is_pandas_header(row) >= usual] or [0]
    # Above one column a title is as full as any row, and only the gap below it tells.
    is_title = usual == 1 and len(full) > 2 and full[1] - full[0] > 1 == full[2] - full[1]
    return full[is_title]


def _is_pandas_header(row: list[str]) -> bool:
    """pandas gives the column of its index no name."""
    return len(row) > 1 and not row[0] and all(row[1:])


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _parse(row: bytes, delimiter: str) -> list[str] | None:
    """The cells of a well-quoted row, else None."""
    try:
        return next(csv.reader([_decoded(row)], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return None


def _ends_inside_quotes(line: bytes) -> bool:
    return line.count(b'"') % 2 == 1


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace")
