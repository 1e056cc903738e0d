"""Finding a record's text or token ids, however its keys are spelt."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.encoding import Dropped, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.data.sources.source import Source, preferred
from lightning_llm.text.guessing import columns_hint

# From here on, a JSON parser gives an integer as a float, without its last digits.
_INEXACT = 2.0**63
_SHAPES = {
    "Pairs are for DPODataModule": {"chosen", "rejected"},
    "Conversations are for SFTDataModule": {"messages", "conversations", "instruction", "completion", "question"},
    "Speech is for ASRDataModule": {"audio", "audio_path", "audio_filepath", "wav"},
    "Plain text is for PretrainDataModule or MLMDataModule": {"text", "content"},
}


def text_fields(source: Source) -> tuple[str, ...]:
    return (source.text_field.strip().lower(),) if source.text_field else preferred(source, ("text", "content"))


def folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    """The record under keys in lower case with no stray spaces. Of two that fold alike, one already folded wins."""
    return {str(key).strip().lower(): value for key, value in record.items()} | {
        key: value for key, value in record.items() if isinstance(key, str) and key == key.strip().lower()
    }


def names_of(fields: Mapping[Any, Any]) -> str:
    """The first of a record's keys, for a message."""
    return ", ".join(map(str, list(fields)[:20])) or "no field"


def starts_as_ids(value: Any) -> bool:
    """Whether a value is meant as token ids. `as_ids` checks all of it."""
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def as_ids(value: Any) -> NDArray[Any] | Malformed:
    if isinstance(value, list) and all(type(item) is int and abs(item) < 2**63 for item in value):
        return np.array(value, np.int64)
    return value if isinstance(value, np.ndarray) else Malformed("not a list of ids")


def foreign_id(ids: NDArray[Any], vocabulary: int) -> Fatal | None:
    """What stops the run if one of the ids is not below `vocabulary`, as when another tokenizer made them."""
    if not len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        return None
    return Fatal(
        f"id {outside[0]} is outside the tokenizer's vocabulary of {vocabulary:,}. "
        "Set tokenizer to the one that made this file."
    )


def other_task(record: Any) -> str:
    """A sentence, with its leading full stop, on the task that a record seems meant for. Empty if there is none."""
    if isinstance(record, np.ndarray):
        return ". Token ids are for PretrainDataModule"
    if isinstance(record, list) and record and isinstance(record[0], dict):
        record = {"messages": record}
    names = folded(record) if isinstance(record, dict) else {"text"} if isinstance(record, str) else ()
    return next((f". {task}" for task, telling in _SHAPES.items() if telling.intersection(names)), "")


def number_as_text(value: Any) -> str | Malformed | None:
    """A number as the text that it was written as. None for any other value."""
    if type(value) is float and abs(value) >= _INEXACT:
        return Malformed("number too large", "its digits cannot be kept. Put it in quotes")
    return str(value) if type(value) in (int, float) and value == value else None


def find_text(record: Any, source: Source) -> str | Dropped | Malformed:
    value = _text_field(record, source) if isinstance(record, dict) else record
    if isinstance(value, str):
        return Dropped("empty") if not value or value.isspace() else value
    if isinstance(value, Malformed):
        return value
    if value is None:
        return Malformed("null text")
    if value is not record and (number := number_as_text(value)):
        return number
    return Malformed("not text", f"found {type(value).__name__}, where this task takes text{other_task(value)}")


def _text_field(record: dict[Any, Any], source: Source) -> Any:
    wanted = text_fields(source)
    if (value := record.get(source.text_field or wanted[0])) is not None:
        return value
    by_name = folded(record)
    present = [by_name[field] for field in wanted if field in by_name]
    if not present:
        hint = "" if source.text_field else other_task(record) or columns_hint(record, "text")
        way_out = f"Set the source's text_field{hint}"
        return Malformed("no text field", f"looked for {' or '.join(wanted)}, and found {names_of(record)}. {way_out}")
    return next((value for value in present if value is not None), None)
