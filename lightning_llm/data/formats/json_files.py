"""JSON as people save it: one value a line, one array, or pretty-printed values in a row. The content decides."""

import codecs
import itertools
import re
from collections.abc import Iterator

from lightning_llm.data.formats.json_scanner import JsonScanner
from lightning_llm.data.formats.json_values import parse_value
from lightning_llm.data.formats.lines import TextFile
from lightning_llm.data.formats.records import Malformed, ReadOptions, Record
from lightning_llm.data.formats.shards import Shards
from lightning_llm.data.formats.stored import StoredFile

_SAMPLED_LINES = 100
_SAMPLED_CHUNKS = 16
# No single JSON value holds this, as it lacks a comma and a string has no raw line end.
_ARRAY_AFTER_ARRAY = re.compile(rb"\][ \t]*+[\r\n]++\[")
_OF_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz|\.zst)?\Z", re.IGNORECASE)
_BLANK = re.compile(rb"(?:%b)?\s*+" % codecs.BOM_UTF8)


class JsonReader:
    def __init__(self, stored: StoredFile) -> None:
        self._file = TextFile(stored)
        self._by_line = _is_json_lines(self._file.head) or _is_one_record(self._file.head, stored.name)
        self.seekable = self._by_line and self._file.seekable

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, self._file.size)
        spans = self._file.lines(shards.start) if self._by_line else self._scan(shards.start)
        stop, shard_of, max_nesting = shards.stop, shards.of, self._file.stored.options.max_nesting
        for offset, position, data in spans:
            if offset >= stop:
                return
            if data[:1] == b"{" or not _BLANK.fullmatch(data):
                yield Record(shard_of(offset), position, parse_value(data, max_nesting))

    def _scan(self, start: int) -> Iterator[tuple[int, int, bytes]]:
        scanner = JsonScanner(self._file)
        spans = scanner.items() if self._is_one_array() else scanner.values()
        return itertools.dropwhile(lambda span: span[0] < start, spans)

    def _is_one_array(self) -> bool:
        if not self._file.head.lstrip().startswith(b"["):
            return False
        return not _ARRAY_AFTER_ARRAY.search(b"".join(itertools.islice(self._file.chunks(), _SAMPLED_CHUNKS)))


def _is_json_lines(head: bytes) -> bool:
    """A vote among the first lines, so that a broken one does not decide."""
    lines = list(itertools.islice(filter(None, map(bytes.strip, head.splitlines())), _SAMPLED_LINES))
    if not lines or not lines[0].startswith((b"{", b"[")):
        return True
    if len(lines) == 1:
        return lines[0].startswith(b"{")
    return 2 * sum(map(_is_whole_record, lines)) >= len(lines)


def _is_one_record(head: bytes, name: str) -> bool:
    """A lone array is a list of records, unless the name promises lines and it holds what no record is by itself."""
    if not _OF_LINES.search(name) or len(lines := head.strip().splitlines()) != 1:
        return False
    items = parse_value(lines[0], ReadOptions.max_nesting)
    return isinstance(items, list) and bool(items) and all(type(item) is int or _is_message(item) for item in items)


def _is_message(item: object) -> bool:
    keys = {key.strip().lower() for key in item} if isinstance(item, dict) else set()
    return "role" in keys or keys >= {"from", "value"}


def _is_whole_record(line: bytes) -> bool:
    if line[:1] + line[-1:] not in (b"{}", b"[]"):
        return False
    return line.count(b"[") == line.count(b"]") or not isinstance(parse_value(line, ReadOptions.max_nesting), Malformed)
