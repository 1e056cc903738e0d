"""Finding a record's text, however its keys are spelt."""

from collections.abc import Mapping
from typing import Any

from lightning_llm.engine.encoding import Dropped
from lightning_llm.engine.formats import Malformed
from lightning_llm.engine.sources import Source


def text_fields(source: Source) -> tuple[str, ...]:
    return (source.text_field.strip().lower(),) if source.text_field else ("text", "content")


def folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    """The record under keys in lower case with no stray spaces. Of two that fold alike, one already folded wins."""
    return {str(key).strip().lower(): value for key, value in record.items()} | {
        key: value for key, value in record.items() if isinstance(key, str) and key == key.strip().lower()
    }


def find_text(record: Any, source: Source) -> str | Dropped | Malformed:
    value = _text_field(record, source) if isinstance(record, dict) else record
    if isinstance(value, str):
        return Dropped("empty") if not value or value.isspace() else value
    if isinstance(value, Malformed):
        return value
    if value is None:
        return Malformed("null text")
    if type(value) in (int, float) and value == value and value is not record:
        return str(value)
    return Malformed("not text", f"found {type(value).__name__}, where this task takes text")


def _text_field(record: dict[Any, Any], source: Source) -> Any:
    wanted = text_fields(source)
    if (value := record.get(source.text_field or "text")) is not None:
        return value
    by_name = folded(record)
    present = [by_name[field] for field in wanted if field in by_name]
    if not present:
        found = ", ".join(map(str, list(record)[:20])) or "none"
        return Malformed(
            "no text field", f"looked for {' or '.join(wanted)}, and found {found}. Set the source's text_field"
        )
    return next((value for value in present if value is not None), None)
