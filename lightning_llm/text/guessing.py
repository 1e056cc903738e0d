"""The `columns` that would probably mend a record of an unknown shape, for the message about it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_llm.data.formats.records import Row
from lightning_llm.data.values import parsed

_SOUNDS_LIKE = {
    "prompt": r"\Aq\Z|\Ain\Z|quest|query|instr|prompt|input|src|source|task|problem|user|human|request|ask",
    "completion": r"\Aa\Z|\Aout|answer|resp|output|target|tgt|reply|complet|solution|gold|assistant|bot|summary|label",
    "chosen": r"chosen|good|best|better|win|(?<!non_)(?<!dis)prefer|accept|positive|_w\Z",
    "rejected": r"reject|bad|wors|los[eti]|non_prefer|disprefer|negative|_l\Z",
    "text": r"text|content|body|doc|article|passage|sentence|transcri|utter|caption|code",
    "audio": r"audio|wav|sound|speech|record|clip|file|path",
    "content": r"content|value|text|message|utter|said|body",
}
_NO_CONTENT = re.compile(r"(\A|[_.\s])(id|uid|uuid|idx|key|url|date|time|timestamp|lang|language|license|split)\Z")
_ROLES = {"system", "user", "human", "assistant", "gpt", "bot", "model"}
_DEEPEST = 3


def columns_hint(record: Any, *wanted: str) -> str:
    """A sentence, with its leading full stop, that gives a field for each of our names. Empty if there is none."""
    if not isinstance(record, dict):
        return ""
    leaves = dict(_leaves(record, "", _DEEPEST))
    leaves |= {name: "" for name in (record.unread if isinstance(record, Row) else ()) if name not in leaves}
    columns = _dialogue_in(leaves) if wanted == ("prompt", "completion") else None
    columns = _assigned(leaves, wanted) if columns is None else columns
    changes = {their: our for their, our in columns.items() if their.strip().lower() != our}
    return f". Try columns: {json.dumps(changes, ensure_ascii=False)}" if changes else ""


def _leaves(fields: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Texts, files and lists of mappings, by their dotted names."""
    for key, given in fields.items():
        name, value = f"{prefix}{key}", parsed(given)
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(value, dict) and "bytes" not in value and depth > 1:
            yield from _leaves(value, f"{name}.", depth - 1)
        elif isinstance(first, str):
            yield f"{name}.0", first
        elif isinstance(value, str | bytes | dict) or isinstance(first, dict):
            yield name, value


def _dialogue_in(leaves: Mapping[str, Any]) -> dict[str, str] | None:
    for name, turns in leaves.items():
        texts = {k: v for k, v in turns[0].items() if isinstance(v, str)} if isinstance(turns, list) else {}
        if role := next((key for key, value in texts.items() if value.strip().lower() in _ROLES), None):
            said = _assigned({key: value for key, value in texts.items() if key != role}, ("content",))
            inner = {f"{name}.{key}": our for key, our in ({role: "role"} | said).items() if key != our}
            return {name: "messages"} | inner
    return None


def _assigned(leaves: Mapping[str, Any], wanted: tuple[str, ...]) -> dict[str, str]:
    """By their names where those tell, and else the longest texts in their order. Which side is better is no guess."""
    free = [name for name in leaves if not _NO_CONTENT.search(name.lower()) and not isinstance(leaves[name], list)]
    found: dict[str, str] = {}
    for our in wanted:
        fitting = [name for name in free if re.search(_SOUNDS_LIKE[our], name.lower()) and name not in found.values()]
        if fitting:
            found[our] = max(fitting, key=lambda name: (name.lower() == our, len(leaves[name])))
    lacking = [our for our in wanted if our not in found]
    rest = [name for name in free if name not in found.values() and isinstance(leaves[name], str)]
    if len(rest) < len(lacking) or {"chosen", "rejected"} & set(lacking):
        return {}
    longest = sorted(rest, key=lambda name: -len(leaves[name]))[: len(lacking)]
    found |= dict(zip(lacking, (name for name in rest if name in longest), strict=True))
    return {found[our]: our for our in wanted}
