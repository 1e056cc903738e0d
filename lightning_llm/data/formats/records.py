"""What every reader is given, what it yields, and which shard a record belongs to."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

SampleBy = Literal["document", "paragraph", "line"]


@dataclass(frozen=True)
class ReadOptions:
    """Everything besides a file's bytes and extension that decides which records it holds."""

    encoding: str | None = None
    """The encoding of text that has no byte-order mark of UTF-8 or UTF-16. Default: UTF-8."""
    sample_by: SampleBy = "document"
    """What one record of a plain text file is."""
    separator: int | None = None
    """The id that ends a document in a flat array of ids."""
    columns: tuple[str, ...] | None = None
    """The fields that the task may use, in lower case. A columnar file that has any of them reads no others."""
    line_index: Path | None = None
    """Where a reader may note how many lines lie before each stretch of this file."""
    max_record_size: int = 256_000_000
    """The most bytes that one record may have."""
    max_compression_ratio: int = 1000
    max_nesting: int = 100
    """The most levels of lists and objects in a record, which is itself the first level."""


class Malformed(NamedTuple):
    """Stands in for a record that cannot be read, so that it can be counted and named."""

    reason: str
    """A short, fixed label to count by, such as `broken JSON`."""
    detail: str = ""


class Row(dict[str, Any]):
    """A row of an Arrow table, where a struct has a null for each key that only others of its column have."""

    def __init__(self, fields: Mapping[str, Any], unread: tuple[str, ...] = ()) -> None:
        super().__init__(fields)
        self.unread = unread
        """The columns of text that were passed over, as the task has no use for their names."""


class Record(NamedTuple):
    shard: int
    position: int
    """The line, row or item, from 1. Far into a huge file, where lines are not counted: minus the byte offset."""
    value: Any
    """A JSON value or row, a `str` of plain text, a NumPy array of one document's ids, or `Malformed`."""


class Reader(Protocol):
    """One file, cut into any number of shards. Together the shards hold each record once, in file order."""

    @property
    def seekable(self) -> bool:
        """Whether one shard can be read without parsing those before it."""

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        """The records of all `count` shards, or of shard `only`. A shard may be empty."""


@runtime_checkable
class SkipsAhead(Protocol):
    """A seekable reader that can begin only at a few places, and works its way from there to a shard."""

    @property
    def starts(self) -> int:
        """The number of those places."""


def place(name: str, position: int) -> str:
    """Where a record is, as a message names it."""
    return f"{name}:{position}" if position > 0 else f"{name}, byte {-position}"


class Shards:
    """`count` equal parts of a file's bytes, rows or ids. A record belongs to the part in which it starts.

    The wanted records are those that start from `start` and before `stop`. Measuring a file can take a pass over
    it, so `measure` is called only if there is more than one part.
    """

    def __init__(self, count: int, only: int | None, measure: Callable[[], int]) -> None:
        if count < 1 or not 0 <= (only or 0) < count:
            raise ValueError(f"There is no shard {only} of {count}.")
        self._count = count
        self._size = max(measure(), 1) if count > 1 else sys.maxsize
        self.start = 0 if only is None else self._first_of(only)
        self.stop = self._size if only is None else self._first_of(only + 1)

    def of(self, offset: int) -> int:
        return offset * self._count // self._size

    def select(self, spans: Iterable[tuple[int, int, bytes]]) -> Iterator[tuple[int, int, bytes]]:
        """The wanted ones among (offset, position, bytes) in file order, each with its shard in place of its offset."""
        for offset, position, data in spans:
            if offset >= self.stop:
                return
            if offset >= self.start:
                yield self.of(offset), position, data

    def _first_of(self, shard: int) -> int:
        return -(-shard * self._size // self._count)
