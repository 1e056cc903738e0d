"""How a DataModule's `encode` and `encode_batch` meet the cache, which knows only encoders."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_llm.console import say
from lightning_llm.data.encoding import Dropped, Example, Fatal, Outcome, RefersToFiles
from lightning_llm.data.fingerprint import Unknowable, fingerprint
from lightning_llm.data.formats import Malformed
from lightning_llm.data.formats.tags import Tagged
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError

if TYPE_CHECKING:
    from lightning_llm.core.datamodule.task import TaskDataModule

Arrays = Mapping[str, Any]
_Rejection = Dropped | Malformed | Fatal


class Rejected(UserError):
    """Raised by a built-in `encode` for a record that it leaves out, so that an override need not look for None."""

    def __init__(self, outcome: _Rejection) -> None:
        super().__init__(": ".join(part for part in outcome[:2] if part))
        self.outcome = outcome


@dataclass
class Context:
    """What a task's own encoder needs beside the records that an override hands it, and what it reports back."""

    encoder: Any
    source: Source = field(default_factory=partial(Source, "records"))
    folder: str = "."
    tag: tuple[str | None, str] | None = None
    files: list[str] = field(default_factory=list)
    outcomes: list[Outcome | None] = field(default_factory=list)
    """What the encoder made of each record, which holds the reason for a None and notes such as `truncated`."""

    def run_encoder(self, records: Sequence[Any]) -> Sequence[Outcome]:
        if isinstance(self.encoder, RefersToFiles):
            tagged = [Tagged(record, *self.tag) if self.tag else record for record in records]
            located = [self.encoder.locate(record, self.folder, self.source) for record in tagged]
            records = [value for value, _ in located]
            self.files += [path for _, paths in located for path in paths]
        found: Sequence[Outcome] = self.encoder.encode(records, self.source)
        self.outcomes += found
        return found

    def run_override(self, encode: Callable[[Any], Arrays | None], record: Any) -> Arrays | None:
        """A user's `encode` on one record. It leaves one outcome, however often it has called the encoder."""
        own = replace(self, outcomes=[None])
        try:
            with using(own):
                encoded = encode(record)
        except (KeyError, ValueError, TypeError) as error:
            encoded, own.outcomes[-1] = None, _rejection(error, record)
        self.outcomes.append(own.outcomes[-1])
        return encoded

    def outcomes_of(self, encoded: Sequence[Arrays | None]) -> list[Outcome | None]:
        """One for each result. If only some records reached the encoder, its rejections go to the Nones in turn."""
        if len(self.outcomes) == len(encoded):
            return self.outcomes
        rejections = (outcome for outcome in self.outcomes if not isinstance(outcome, Example))
        return [next(rejections, None) if arrays is None else None for arrays in encoded]


current_context: ContextVar[Context | None] = ContextVar("current_context", default=None)


@contextmanager
def using(context: Context) -> Iterator[None]:
    token = current_context.set(context)
    try:
        yield
    finally:
        current_context.reset(token)


class _Placed(NamedTuple):
    record: Any
    folder: str = ""
    tag: tuple[str | None, str] | None = None


class OverrideEncoder:
    """The encoder of a DataModule that overrides a method of encoding. `inner` is its task's own, if it has one.

    It takes on whatever else `inner` can do, such as finding the files that a record names.
    """

    def __init__(self, data: "TaskDataModule", inner: Any) -> None:
        self._data, self._inner = data, inner
        self._this_run = uuid.uuid4().hex
        self._causes: list[str] = []
        self._files: list[str] = []
        self._names: list[str] = []
        self.separator = inner and inner.separator
        vars(self).update({name: getattr(inner, name) for name in ("room", "join", "tags_of") if hasattr(inner, name)})
        if isinstance(inner, RefersToFiles):
            self.locate = _place

    @cached_property
    def key(self) -> str:
        """Found at the first use, when the task's own `setup` has run."""
        data = self._data
        try:
            code = [fingerprint(method) for method in (data.encode, data.encode_batch, data.measure, data.expand)]
        except Unknowable as cause:
            if not self._causes:
                say(f"encode {cause}, which may change unnoticed, so each run prepares its data anew.")
            self._causes.append(str(cause))
            return self._this_run
        return digest("records", code, self._inner and self._inner.key, data.resume_settings() | {"batch_tokens": None})

    def fields(self, source: Source) -> None:
        return None

    def apart(self) -> "OverrideEncoder":
        return OverrideEncoder(self._data, self._inner.apart())

    def take_files(self) -> list[str]:
        files, self._files = self._files, []
        return files

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        placed = (value if isinstance(value, _Placed) else _Placed(value) for value in values)
        outcomes: list[Outcome] = []
        for (folder, tag), group in groupby(placed, key=lambda each: each[1:]):
            context = Context(self._inner, source, folder, tag, self._files)
            outcomes += self._outcomes([each.record for each in group], context)
        return outcomes

    def _outcomes(self, records: list[Any], context: Context) -> list[Outcome]:
        context.outcomes = []
        try:
            with using(context):
                # An override may change its records, and they are needed again if it fails.
                encoded = list(self._data.encode_batch(deepcopy(records)))
        except (KeyError, ValueError, TypeError) as error:
            if len(records) == 1:
                return [_rejection(error, records[0])]
            # Halving finds the records at fault, and still encodes the others in bulk.
            half = len(records) // 2
            return self._outcomes(records[:half], context) + self._outcomes(records[half:], context)
        if len(encoded) != len(records):
            raise UserError(f"encode_batch got {len(records)} records and gave {len(encoded)}. Give None to drop one.")
        return list(map(self._outcome, encoded, context.outcomes_of(encoded)))

    def _outcome(self, encoded: Arrays | None, of_encoder: Outcome | None) -> Outcome:
        if isinstance(of_encoder, Fatal):
            return of_encoder
        if encoded is None:
            return of_encoder if isinstance(of_encoder, Dropped | Malformed) else Dropped("left out by the task")
        columns = {name: np.asarray(values).flatten() for name, values in encoded.items()}
        for name in (name for name in columns if columns[name].dtype.kind not in "biuf"):
            return Malformed("cannot be encoded", f"encode must give numbers, but {name} is {encoded[name]!r:.60}")
        self._names = self._names or sorted(columns)
        if sorted(columns) != self._names:
            return Fatal(f"encode gives {sorted(columns)}, but gave {self._names} before. All records need the same.")
        columns |= {name: flags.astype(np.uint8) for name, flags in columns.items() if flags.dtype.kind == "b"}
        if isinstance(size := self._data.measure(columns), Dropped):
            return size
        return Example(columns, *size, of_encoder.notes if isinstance(of_encoder, Example) else ())


def _place(value: Any, folder: str, source: Source) -> tuple[_Placed, Iterable[str]]:
    """An override gets a record as its file has it. What it names is looked up when the task's encoder gets it."""
    return (_Placed(value.record, folder, value[1:]) if isinstance(value, Tagged) else _Placed(value, folder)), ()


def _rejection(error: Exception, record: Any) -> _Rejection:
    if isinstance(error, Rejected):
        return error.outcome
    if isinstance(error, KeyError):
        found = f", and found {', '.join(map(str, record))}" if isinstance(record, dict) else ""
        return Malformed("missing field", f"looked for {error.args[0]}{found}")
    return Malformed("cannot be encoded", str(error))
