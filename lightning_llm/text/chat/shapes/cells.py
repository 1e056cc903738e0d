"""What a table does to messages: it holds them as text, or fills their structs with nulls."""

from typing import Any

from lightning_llm.data.values import parsed
from lightning_llm.text.chat.conversations import DIALOGUES
from lightning_llm.text.chat.messages import malformed
from lightning_llm.text.fields import folded

_ALWAYS_NESTED = (*DIALOGUES, "contents", "history", "tools", "functions", "reward_model", "extra_info")
_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_HOLD_MESSAGES = (*DIALOGUES, "contents", "prompt", "completion", "input", *_SIDES[0], *_SIDES[1])


def from_text(fields: dict[str, Any]) -> dict[str, Any]:
    """A text that spells messages may be just what a user says, so an answer is parsed only where its prompt is."""
    found = {name: _nested(fields[name], name) for name in _ALWAYS_NESTED if name in fields}
    if _are_messages(prompt := parsed(fields.get("prompt"))):
        found["prompt"] = prompt
        found |= {"completion": answer} if _are_messages(answer := parsed(fields.get("completion"))) else {}
    for sides in _SIDES:
        both = {side: parsed(fields.get(side)) for side in sides}
        if all(map(_are_messages, both.values())):
            found |= both | ({"input": parsed(fields.get("input"))} if sides is _SIDES[1] else {})
    return fields | found


def without_filling(fields: dict[str, Any], is_row: bool) -> dict[str, Any]:
    """Arrow gives each call the arguments of all others, and each tool their parameters, as does JSON saved from it.

    This comes before any text is parsed, since a null that a text spells is meant.
    """
    turns = (turn for name in _HOLD_MESSAGES if isinstance(fields.get(name), list) for turn in fields[name])
    if not is_row and not any(isinstance(turn, dict) and _is_filled(turn) for turn in turns):
        return fields
    return fields | {name: _pruned(fields[name]) for name in (*_HOLD_MESSAGES, "tools", "functions") if name in fields}


def _nested(value: Any, name: str) -> Any:
    value = parsed(value)
    if name in DIALOGUES and isinstance(value, str) and value.lstrip().startswith("[{"):
        raise malformed("broken JSON", f"{name} is text that opens a list of messages, but is no JSON")
    return list(map(parsed, value)) if isinstance(value, list) else value


def _are_messages(value: Any) -> bool:
    items = [folded(item) if isinstance(item, dict) else {} for item in (value if isinstance(value, list) else [value])]
    return bool(items) and all({"role", "content"} <= item.keys() or {"from", "value"} <= item.keys() for item in items)


def _is_filled(turn: dict[str, Any]) -> bool:
    """A client library leaves nulls in the assistant's messages too, but only a table puts them into the user's."""
    parts = turn.get("content") or turn.get("parts")
    structs = [turn, *(part for part in (parts if isinstance(parts, list) else ()) if isinstance(part, dict))]
    return turn.get("role") == "user" and any(value is None for struct in structs for value in struct.values())


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    return list(map(_pruned, value)) if isinstance(value, list) else value
