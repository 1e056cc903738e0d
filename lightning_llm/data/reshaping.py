"""A source's `columns` and `transform`, which change its records before any task sees them."""

import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from lightning_llm.console import say
from lightning_llm.data.columns import ColumnNames, UnknownColumn, rename
from lightning_llm.data.encoding import Changed, Dropped
from lightning_llm.data.fingerprint import Unknowable, fingerprint
from lightning_llm.data.formats import Malformed, Reader, Record, place
from lightning_llm.data.formats.records import Row
from lightning_llm.data.formats.tags import Tagged
from lightning_llm.data.values import content_of, plain
from lightning_llm.errors import UserError, import_function

_RECORDS_AT_ONCE = 256
_LEFT_OUT = Dropped("left out by transform")


class Transform:
    """A user's function, with the key under which its results are cached as long as nothing that it uses changes."""

    def __init__(self, given: str | Callable[[Any], Any]) -> None:
        self._given, self._function = given, import_function("transform", given)
        try:
            self.key = fingerprint(self._function)
        except Unknowable as cause:
            say(f"transform {cause}, which may change unnoticed, so each run prepares its data anew.")
            self.key = uuid.uuid4().hex

    def is_outdated(self) -> bool:
        try:
            return fingerprint(import_function("transform", self._given)) != self.key
        except Unknowable:
            return True

    def __call__(self, record: Any) -> list[Any]:
        """What it draws from `random` or NumPy follows from the record, so every rank and resume gets the same."""
        seed = xxhash.xxh32_intdigest(content_of(record)[0])
        random.seed(seed)
        np.random.seed(seed)
        result = self._function(record)
        several = result if isinstance(result, list | tuple | Iterator) else [result]
        return [plain(each) for each in several if each is not None]


class ReshapedReader:
    """The records that one gives keep its position. `name` is that of the file, for messages."""

    def __init__(
        self, reader: Reader, name: str, columns: ColumnNames | None, transform: Callable[[Any], Any] | None
    ) -> None:
        self._reader, self._name, self._columns, self._transform = reader, name, columns, transform

    @property
    def seekable(self) -> bool:
        return self._reader.seekable

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        records = self._reader.records(count, only)
        while batch := list(islice(records, _RECORDS_AT_ONCE)):
            with _own_random_state():
                reshaped = [record._replace(value=value) for record in batch for value in self._values(record)]
            yield from reshaped

    def _values(self, record: Record) -> list[Any]:
        if isinstance(value := record.value, Malformed):
            return [value]
        wrap, given = partial(_like, value), value.record if isinstance(value, Tagged) else value
        try:
            renamed, missing = rename(given, self._columns) if self._columns else (given, [])
        except UnknownColumn as error:
            return [Malformed("no such column", str(error))]
        notes = [Changed(f"without the column {name}") for name in missing]
        if self._transform is None:
            return [*notes, wrap(renamed)]
        try:
            return [*notes, *(map(wrap, results) if (results := self._transform(renamed)) else [_LEFT_OUT])]
        except (KeyError, ValueError, TypeError) as error:
            found = f". The record has {', '.join(map(str, renamed))}" if isinstance(renamed, dict) else ""
            return [Malformed("transform failed", f"it raised {type(error).__name__}: {error}{found}")]
        except Exception as error:  # It is the user's code.
            where = place(self._name, record.position)
            raise UserError(f"{where}: transform raised {type(error).__name__}: {error}") from error


def _like(original: Any, value: Any) -> Any:
    """A new record in the wrapping of the one that it was made from."""
    if isinstance(original, Tagged):
        return original._replace(record=_like(original.record, value))
    return Row(value, original.unread) if isinstance(original, Row) and isinstance(value, dict) else value


@contextmanager
def _own_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
