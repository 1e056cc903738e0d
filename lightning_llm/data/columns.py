"""Renaming a record's fields, from the names that its owner uses to those that a task looks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_llm.data.values import parsed
from lightning_llm.errors import UserError, suggestion

ColumnNames = Mapping[str, str | None]
"""From their name to ours, or to None for a field to leave out."""
_MISSING: Any = object()


class UnknownColumn(Exception):
    """A name that a record lacks, while it has one that is spelt nearly the same."""


def require_columns(columns: ColumnNames | None) -> None:
    names = [*columns, *filter(None, columns.values())] if isinstance(columns, Mapping) else [columns or ""]
    if not all(isinstance(name, str) for name in names) or isinstance(columns, str):
        raise UserError(f"columns is {columns!r}, but it must map your names to ours, as in {{'body': 'text'}}.")
    theirs: dict[str, str] = {}
    for their, our in (columns or {}).items():
        if our and "." not in their and theirs.setdefault(our, their) != their:
            raise UserError(f"columns makes {our} of both {theirs[our]} and {their}. To join fields, use transform.")


def roots_of(columns: ColumnNames) -> tuple[str, ...]:
    """The top-level fields that the names may lead into, in lower case."""
    return tuple(root.strip().lower() for name in columns for root in (name, name.partition(".")[0]))


def rename(record: Any, columns: ColumnNames) -> tuple[Any, list[str]]:
    """The renamed record, and the names that it lacked. One that has our name already lacks nothing.

    Dots lead into a record: by a key, by the index of a list's item, or without an index into each of its items.
    """
    if isinstance(record, list):
        return [rename(item, columns)[0] for item in record], []
    if not isinstance(record, dict):
        return record, []
    record, outer = dict(record), {}
    for their, our in columns.items():
        if _key_in(record, their) is not _MISSING or not _rename_in_items(record, their.split("."), our):
            outer[their] = our
    found = {their: _value_at(record, their) for their in outer}
    missing = [name for name, our in outer.items() if our and found[name] is _MISSING and our not in record]
    for name in missing:
        if hint := suggestion(name, (key for key in map(str, record) if key not in columns)):
            raise UnknownColumn(f"columns names {name}, but the record has {', '.join(map(str, record))}.{hint}")
    ours = {our: found[their] for their, our in outer.items() if our and found[their] is not _MISSING}
    gone = {_key_in(record, name) for name in (*outer, *ours)}
    return {key: value for key, value in record.items() if key not in gone} | ours, missing


def _key_in(fields: dict[Any, Any], name: str) -> Any:
    if name in fields:
        return name
    return next((key for key in fields if str(key).strip().lower() == name.strip().lower()), _MISSING)


def _child(value: Any, part: str) -> Any:
    if isinstance(value := parsed(value), dict):
        return value.get(_key_in(value, part), _MISSING)
    if isinstance(value, list) and _is_index(part) and -len(value) <= int(part) < len(value):
        return value[int(part)]
    return _MISSING


def _value_at(record: dict[Any, Any], name: str) -> Any:
    if (key := _key_in(record, name)) is not _MISSING:
        return record[key]
    value: Any = record
    for part in name.split("."):
        value = _child(value, part)
    return value


def _rename_in_items(fields: dict[Any, Any], path: Sequence[str], our: str | None) -> bool:
    """Whether the path passes a list without an index. The rest of it has then been renamed in each item."""
    if len(path) < 2 or (key := _key_in(fields, path[0])) is _MISSING:
        return False
    value = parsed(fields[key])
    if isinstance(value, list) and not _is_index(path[1]):
        fields[key] = rename(value, {".".join(path[1:]): our})[0]
        return True
    if isinstance(value, dict) and _rename_in_items(value := dict(value), path[1:], our):
        fields[key] = value
        return True
    return False


def _is_index(part: str) -> bool:
    return part.removeprefix("-").isdecimal()
