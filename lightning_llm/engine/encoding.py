"""What a task tells the engine about one record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from lightning_llm.engine.formats import Malformed
from lightning_llm.engine.sources import Source

Columns = Mapping[str, NDArray[Any]]


class Example(NamedTuple):
    """A record that is kept. Two with equal columns are duplicates."""

    columns: Columns
    """Flat arrays, with the same names and types in every example."""
    length: int
    """What it takes of a micro-batch's budget. At least 1."""
    targets: int
    """How many terms it adds to the loss."""


class Dropped(NamedTuple):
    """A well-formed record with nothing to train on. Unlike `Malformed`, any number of these is allowed."""

    reason: str
    detail: str = ""


class Fatal(NamedTuple):
    """A record that shows its whole file to be wrong for this run."""

    detail: str


Outcome = Example | Dropped | Malformed | Fatal


class Encoder(Protocol):
    """Turns records into examples. It is pickled for the process that prepares the next window."""

    @property
    def key(self) -> str:
        """A digest of everything that decides the outcomes."""

    @property
    def separator(self) -> int | None:
        """The id that ends a document in a flat array of ids."""

    def fields(self, source: Source) -> tuple[str, ...] | None:
        """The only fields that `encode` looks at, if it can tell."""

    def encode(self, values: Sequence[Any], source: Source) -> Sequence[Outcome]:
        """One outcome for each value."""
