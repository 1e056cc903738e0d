"""JSON as people save it: one value a line, one array, or pretty-printed values in a row. The content decides."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from lightning_llm.data.formats.json_scanner import JsonScanner
from lightning_llm.data.formats.lines import NOT_UTF8, Line, TextFile
from lightning_llm.data.formats.records import Malformed, ReadOptions, Record, Shards
from lightning_llm.data.formats.stored import StoredFile

_SAMPLED_LINES = 100
_SAMPLED_CHUNKS = 16
# No single JSON value holds this, as it lacks a comma and a string has no raw line end.
_ARRAY_AFTER_ARRAY = re.compile(rb"\][ \t]*+[\r\n]++\[")
_OF_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz|\.zst)?\Z", re.IGNORECASE)
_BLANK = re.compile(rb"(?:%b)?\s*+" % codecs.BOM_UTF8)
LONE_SURROGATE = Malformed("lone surrogate", "A string holds half of a UTF-16 pair.")
_TOO_DEEP = Malformed("JSON nested too deeply", "If that is meant, raise max_nesting.")
_PYTHON_STYLE = re.compile(rb"\s*[\[{][\[{\s]*'")


class JsonReader:
    def __init__(self, stored: StoredFile) -> None:
        self._file = TextFile(stored)
        self._by_line = _is_json_lines(self._file.head) or _is_one_record(self._file.head, stored.name)
        self.seekable = self._by_line and self._file.seekable

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, self._file.size)
        max_nesting = self._file.stored.options.max_nesting
        for shard, position, data in shards.select(self._spans(shards.start)):
            if data[:1] == b"{" or not _BLANK.fullmatch(data):
                yield Record(shard, position, parse_value(data, max_nesting))

    def _spans(self, start: int) -> Iterator[Line]:
        if self._by_line:
            return self._file.lines(start)
        scanner = JsonScanner(self._file)
        return scanner.items() if self._is_one_array() else scanner.values()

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


def parse_value(data: bytes, max_nesting: int) -> Any:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # Files that are joined with cat keep their byte-order marks.
        value = _parse_leniently(data.removeprefix(codecs.BOM_UTF8), error.msg)
    return _TOO_DEEP if _is_deeper(value, max_nesting) else value


def has_lone_surrogate(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


def _parse_leniently(data: bytes, complaint: str) -> Any:
    """Parse what orjson refuses. NaN and Infinity, which Python writes, pass; all else is a record to skip."""
    try:
        value = json.loads(data.decode())
        return LONE_SURROGATE if has_lone_surrogate(value) else value
    except UnicodeDecodeError:
        return NOT_UTF8
    except RecursionError:
        return _TOO_DEEP
    except ValueError:
        if _PYTHON_STYLE.match(data):
            return Malformed("single quotes", "JSON needs double quotes: write it with json.dumps, not str.")
        return Malformed("broken JSON", complaint)


def _is_deeper(value: Any, levels: int) -> bool:
    if (kind := type(value)) is not dict and kind is not list:
        return False
    if levels == 0:
        return True
    # A plain loop, since this runs for every record and most have nothing to descend into.
    for child in value.values() if kind is dict else value:
        if (type(child) is dict or type(child) is list) and _is_deeper(child, levels - 1):
            return True
    return False
