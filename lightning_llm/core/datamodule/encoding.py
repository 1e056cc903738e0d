"""The engine's view of a task that encodes one record at a time."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.console import say
from lightning_llm.core.datamodule.fingerprint import Unknowable, fingerprint
from lightning_llm.data.dataset import IGNORE
from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.source import Source

Encode = Callable[[Any], Mapping[str, Any] | None]


class RecordEncoder:
    """Follows the rules that `TaskDataModule.encode` states. `settings` are those of its DataModule."""

    separator = None

    def __init__(self, encode: Encode, max_length: int, settings: object) -> None:
        self._encode = encode
        self._max_length = max_length
        self._settings = settings
        self._this_run = uuid.uuid4().hex
        self._causes: list[str] = []

    @cached_property
    def key(self) -> str:
        """Found at the first use, when the task's own `setup` has run."""
        try:
            return digest("records", fingerprint(self._encode), self._max_length, self._settings)
        except Unknowable as cause:
            if not self._causes:
                say(f"encode {cause}, which may change unnoticed, so each run prepares its data anew.")
            self._causes.append(str(cause))
            return self._this_run

    def fields(self, source: Source) -> None:
        return None

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        return [self._outcome(value) for value in values]

    def _outcome(self, record: Any) -> Outcome:
        try:
            encoded = self._encode(record)
        except KeyError as error:
            found = f", and found {', '.join(map(str, record))}" if isinstance(record, dict) else ""
            return Malformed("missing field", f"looked for {error.args[0]}{found}")
        except (ValueError, TypeError) as error:
            return Malformed("cannot be encoded", str(error))
        if encoded is None:
            return Dropped("left out by the task")
        columns = {name: _numbers(name, values) for name, values in encoded.items()}
        length = len(columns["input_ids"])
        targets = int((columns["labels"][1:] != IGNORE).sum()) if "labels" in columns else 1
        if length > self._max_length:
            return Dropped("too long", f"{length:,} tokens")
        return Example(columns, length, targets) if length and targets else Dropped("no label")


def _numbers(name: str, values: Any) -> NDArray[Any]:
    array = np.asarray(values).flatten()
    if array.dtype.kind not in "biuf":
        raise TypeError(f"encode must return numbers, but {name} holds {array.dtype}.")
    return array.astype(np.uint8) if array.dtype.kind == "b" else array
