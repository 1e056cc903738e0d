"""Encoders: what a task tells the cache about one record."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from numpy.typing import NDArray

from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import Ints
from lightning_llm.data.sources.source import Source

if TYPE_CHECKING:
    from lightning_llm.data.cache.prepared import PreparedShard

Columns = Mapping[str, NDArray[Any]]
UNHASHED = "record as JSON"
"""The one column that has no say in which examples are duplicates, or are held out."""


class Example(NamedTuple):
    """A record that is kept. Two are duplicates if their columns are equal, or the one named `identity`."""

    columns: Columns
    """Flat arrays, with the same names and types in every example."""
    length: int
    """What it takes of a micro-batch's budget. At least 1."""
    targets: int
    """How many terms it adds to the loss."""
    notes: tuple[str, ...] = ()
    """Short, fixed labels for what was changed in it, such as `truncated`. The report counts them."""


class Dropped(NamedTuple):
    """A well-formed record with nothing to train on. Unlike `Malformed`, any number of these is allowed."""

    reason: str
    detail: str = ""
    missed: Mapping[str, int] = MappingProxyType({})
    """What it would have added to a metric, such as its words, where leaving it out would flatter that."""


class Changed(NamedTuple):
    """From a reader, ahead of a record: a note on it for the report."""

    note: str


class Fatal(NamedTuple):
    """A record that shows its whole file to be wrong for this run."""

    detail: str


Outcome = Example | Dropped | Malformed | Fatal


class _Reads(Protocol):
    @property
    def key(self) -> str:
        """A digest of everything that decides the outcomes."""

    @property
    def separator(self) -> int | None:
        """The id that ends a document in a flat array of ids."""

    def fields(self, source: Source) -> tuple[str, ...] | None:
        """The only fields that it looks at, if it can tell."""


class EncodesRecords(_Reads, Protocol):
    def encode(self, values: Sequence[Any], source: Source) -> Sequence[Outcome]:
        """One outcome for each value."""


@runtime_checkable
class EncodesShards(_Reads, Protocol):
    def encode_shard(self, batches: Iterable[Sequence[Any]], source: Source) -> Iterable[tuple[int, Outcome]]:
        """Any number of outcomes from all of a shard's values, each with the number of the value that it begins in."""


@runtime_checkable
class EncodesInThreads(EncodesRecords, Protocol):
    """An encoder that spends much of its time outside the interpreter, while the next records can be read."""

    @property
    def is_thread_safe(self) -> bool: ...


Encoder = EncodesRecords | EncodesShards
"""Turns records into examples. It is pickled for the process that prepares the next window."""


class Rows(Protocol):
    """What a window takes its records from: a prepared shard, or the chunks that its documents are joined into."""

    lengths: Ints
    targets: Ints

    def columns(self, row: int) -> Columns: ...

    def origins(self, row: int) -> list[tuple[str, int]]:
        """The file and the position of the record that a row came from, or of each that was joined into it."""

    def digest(self) -> str:
        """Of the content, whichever files held it."""


@runtime_checkable
class JoinsRecords(Protocol):
    """An encoder whose examples are documents. Once copies and held-out ones are gone, they are joined into chunks."""

    @property
    def room(self) -> int:
        """How many of their tokens make a chunk."""

    def join(self, shard: "PreparedShard", rows: Ints, skipped: Ints) -> Rows:
        """The chunks of these documents, each without its first `skipped` tokens."""

    def apart(self) -> Encoder:
        """The same, but no chunk holds more than one document."""


@runtime_checkable
class RefersToFiles(Protocol):
    """An encoder whose records name other files, such as audio. A change to one of those outdates the cache too."""

    def locate(self, value: Any, folder: str, source: Source) -> tuple[Any, Iterable[str]]:
        """What `encode` gets in place of a record of a file in `folder` (empty if remote), and the paths it names."""


@runtime_checkable
class MeetsFiles(Protocol):
    """An encoder that learns only as it encodes which files its records name."""

    def take_files(self) -> Iterable[str]:
        """Those that it has met since the last call."""


@runtime_checkable
class TakesTags(Protocol):
    """An encoder whose records may each have a row in a CSV file. It then gets them as `Tagged`."""

    def tags_of(self, file: Path) -> Path | None:
        """Where the tags of a data file would be. Nothing if none are wanted."""
