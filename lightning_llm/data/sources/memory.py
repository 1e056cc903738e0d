"""Records that a program holds: a list, a `datasets.Dataset` or a data frame. They are read where they lie."""

import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from lightning_llm.data.formats.records import Record, Row, Shards
from lightning_llm.data.values import content_of, plain
from lightning_llm.errors import UserError

if TYPE_CHECKING:
    from typing import Protocol

    class _Table(Protocol):
        @property
        def shape(self) -> Any: ...

    InMemory = Sequence[Any] | _Table
else:
    # Configs are parsed by these annotations, and can only name files.
    InMemory = str

_ROWS_AT_ONCE = 256
_TABLES = {"datasets": "Dataset", "pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "Table"}


class Content(NamedTuple):
    digest: str
    size: int
    """About what the records would take in a file of JSON lines."""


class Records(ABC):
    """A reader whose shards are ranges of rows."""

    seekable = True
    fills_nulls = False
    """Whether each struct has the keys of all others in its column, as in Arrow."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _rows(self, start: int, stop: int) -> Iterable[Any]: ...

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, self.__len__)
        stop = min(shards.stop, len(self))
        for first in range(shards.start, stop, _ROWS_AT_ONCE):
            for index, row in enumerate(self._rows(first, min(first + _ROWS_AT_ONCE, stop)), first):
                yield Record(shards.of(index), index + 1, Row(row) if self.fills_nulls else row)

    @cached_property
    def content(self) -> Content:
        """The same for equal records in an equal order, whatever holds them."""
        hasher, total = xxhash.xxh3_128(), 0
        for record in self.records():
            data, size = content_of(record.value)
            hasher.update(data + b"\n")
            total += size + 1
        return Content(hasher.hexdigest(), total)

    def stamp(self) -> str | None:
        """If the records lie in files: a digest that takes no pass over them, and differs once they do."""
        return None


class _Copy(Records):
    """The records as they were given. What their owner does to them later must not reach a cache under their digest."""

    def __init__(self, records: Iterable[Any], fills_nulls: bool = False) -> None:
        self.fills_nulls = fills_nulls
        rows = [_pickled(plain(record), number) for number, record in enumerate(records, 1)]
        self._offsets = np.fromiter(accumulate(map(len, rows), initial=0), np.int64)
        self._data = b"".join(rows)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _rows(self, start: int, stop: int) -> Iterable[Any]:
        return (pickle.loads(self._data[a:b]) for a, b in pairwise(self._offsets[start : stop + 1].tolist()))


class _Dataset(Records):
    """Audio and images stay the bytes or paths that are stored, unless the dataset has a transform of its own."""

    fills_nulls = True

    def __init__(self, dataset: Any) -> None:
        form = dataset.format
        self._is_stored = form["type"] != "custom"
        columns = None if form["output_all_columns"] else form["columns"]
        self._dataset = dataset.with_format("arrow", columns) if self._is_stored else dataset.with_format(**_flat(form))

    def __len__(self) -> int:
        return len(self._dataset)

    def stamp(self) -> str | None:
        """A mapped dataset is pickled as the names of its files, and the steps that select from them."""
        if not self._is_stored or not (files := self._dataset.cache_files):
            return None
        stats = [Path(file["filename"]).stat() for file in files]
        return xxhash.xxh3_128_hexdigest(pickle.dumps((self._dataset, [(s.st_size, s.st_ctime_ns) for s in stats])))

    def _rows(self, start: int, stop: int) -> Iterable[Any]:
        if not self._is_stored:
            return (plain(self._dataset[index]) for index in range(start, stop))
        columns, features = self._dataset[start:stop].to_pydict(), self._dataset.features
        columns |= {name: features.decode_column(columns[name], name) for name in columns if name in self._in_json}
        return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    @cached_property
    def _in_json(self) -> set[str]:
        return {name for name, feature in self._dataset.features.items() if "Json(" in repr(feature)}


def is_table(value: object) -> bool:
    return _library_of(value) is not None


def hold(data: Any) -> tuple[str, Records]:
    """What reports call the data, and its records."""
    library, name = _library_of(data), type(data).__name__
    if library == "datasets":
        return name, _Dataset(data)
    if library == "pandas":
        return name, _copy_of_frame(data)
    if library is not None:
        return name, _Copy(data.iter_rows(named=True) if library == "polars" else data.to_pylist(), fills_nulls=True)
    if isinstance(data, Mapping):
        names = ", ".join(map(str, list(data)[:10]))
        raise UserError(f"The data is a {name} of {names}. Give one split of it, or a list of records.")
    if isinstance(data, bytes) or not (isinstance(data, Sequence) or hasattr(data, "tolist")):
        raise UserError(
            f"The data is a {name}, but it must be a path, a list of records, a Dataset or a DataFrame, since it is "
            "read more than once. Put its records in a list."
        )
    return name, _Copy(data)


def _library_of(value: object) -> str | None:
    """No value can be of a library that has not been imported."""
    loaded = (library for library in _TABLES if library in sys.modules)
    return next((each for each in loaded if isinstance(value, getattr(sys.modules[each], _TABLES[each], ()))), None)


def _flat(form: dict[str, Any]) -> dict[str, Any]:
    """A dataset's format as the arguments that set it."""
    return {name: value for name, value in form.items() if name != "format_kwargs"} | dict(form["format_kwargs"])


def _copy_of_frame(frame: Any) -> _Copy:
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise UserError(f"The DataFrame has two columns named {twice[0]}. Drop or rename one.")
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    # pandas gives the lists of an Arrow table as arrays.
    return _Copy(rows, any(isinstance(cell, np.ndarray) for row in rows[:_ROWS_AT_ONCE] for cell in row.values()))


def _pickled(record: Any, number: int) -> bytes:
    try:
        return pickle.dumps(record)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(f"Record {number:,} has a field that is not data ({error}). Leave it out.") from error
