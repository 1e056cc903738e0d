"""What every reader is given and what it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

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


def place(name: str, position: int) -> str:
    """Where a record is, as a message names it."""
    return f"{name}:{position}" if position > 0 else f"{name}, byte {-position}"
