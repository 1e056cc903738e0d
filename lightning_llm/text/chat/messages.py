"""Messages, however a file spells them, in the one form that chat templates take.

A message has a `role` and a string as `content`. An assistant's may have `think`, `tool_calls`, and a `weight` of 0
if it is only context. Arguments of calls are mappings, unless their text is no JSON.
"""

import json
from typing import Any

import orjson

from lightning_llm.data.encoding import Dropped, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.text.fields import folded, number_as_text

Message = dict[str, Any]

IMAGE = "<image>"
"""The mark that stands in a message's content where an image is shown."""

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
NO_IMAGES = "Images are trained by SFT, with the processor of an image-text model"
_REASONING = ("think", "reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_call", "function_call", "tool_use")


class UnusableConversation(Exception):
    """Ends the work on one record, with the outcome to count it under."""

    def __init__(self, outcome: Dropped | Malformed | Fatal) -> None:
        super().__init__(outcome)
        self.outcome = outcome


def malformed(reason: str, detail: str = "") -> UnusableConversation:
    return UnusableConversation(Malformed(reason, detail))


def first_of(fields: dict[str, Any], *names: str) -> Any:
    """The first of these fields that has a value. A table gives null for the fields that a row lacks."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(number := number_as_text(value), Malformed):
        raise UnusableConversation(number)
    if number is not None:
        return number
    if value is None:
        raise malformed("null text", f"{what} has no text")
    raise malformed("not text", f"{what} is a {type(value).__name__}")


def read_messages(value: Any, role: str, what: str) -> list[Message]:
    """A list of messages, one message, or a text that `role` says."""
    if isinstance(value, list):
        return [_read_message(item) for item in value]
    return [_read_message(value) if isinstance(value, dict) else {"role": role, "content": as_text(value, what)}]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Definitions in OpenAI's wrapping, from a list or its JSON text."""
    tools = _parsed(value) if not isinstance(value, str) or value.strip() else None
    tools = [tools] if isinstance(tools, dict) else tools or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise malformed("broken tools", "tools must be a list of JSON schemas, or its JSON text")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _read_message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise malformed("not a message", f"found a {type(item).__name__} among the messages")
    fields = folded(item)
    if (given := first_of(fields, "role", "from")) is None:
        raise malformed("not a message", f"looked for role or from, and found {', '.join(fields) or 'nothing'}")
    alias = str(given).strip().lower()
    if (role := _ROLE_OF.get(alias)) is None:
        raise malformed("unknown role", f'role "{given}" is not one of {", ".join(_ROLES)}')
    content = first_of(fields, "content", "value", "text")
    message = {"role": role} | {key: fields[key] for key in ("name", "tool_call_id") if fields.get(key) is not None}
    if role == "assistant":
        parts = [{"type": alias, "value": content}] if alias == "function_call" else content
        return message | _read_answer(fields, parts)
    if role == "tool" and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)
    return message | {"content": "".join(_sorted_parts(content, f"a {role} message")["text"])}


def _read_answer(fields: dict[str, Any], content: Any) -> Message:
    reasoning, listed = first_of(fields, *_REASONING), first_of(fields, "tool_calls", "function_call")
    parts = _sorted_parts("" if content is None and (reasoning or listed) else content, "an assistant message")
    answer: Message = {"content": "".join(parts["text"])}
    if reasoning is not None or parts["think"]:
        answer["think"] = "".join(parts["think"]) or as_text(reasoning, "the reasoning")
    if calls := [call for value in [*parts["calls"], listed or []] for call in _read_calls(value)]:
        answer["tool_calls"] = calls
    return answer | ({"weight": 0} if fields.get("weight") == 0 else {})


def _is_text_or_parts(content: Any) -> bool:
    if isinstance(content, list):
        kinds = {str(folded(part).get("type")).strip().lower() if isinstance(part, dict) else None for part in content}
        return kinds == {"text"}
    return not isinstance(content, dict | bool)


def _sorted_parts(content: Any, what: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"text": [], "think": [], "calls": []}
    for part in content if isinstance(content, list) else [as_text(content, what)]:
        fields = folded(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text")).strip().lower()
        value = first_of(fields, kind, "text", "value", "content")
        if kind in _CALLS:
            found["calls"].append(fields if value is None else value)
        elif kind in ("text", "input_text", "output_text", *_REASONING):
            found["think" if kind in _REASONING else "text"].append(as_text(value, what))
        else:
            raise malformed("not text", f"{what} has a part of type {kind}" + f". {NO_IMAGES}" * ("image" in kind))
    return found


def _read_calls(value: Any) -> list[dict[str, Any]]:
    calls = _parsed(value)
    return [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any) -> dict[str, Any]:
    fields = folded(call) if isinstance(call, dict) else {}
    function = folded(fields["function"]) if isinstance(fields.get("function"), dict) else fields
    if not isinstance(function.get("name"), str):
        raise malformed("broken tool call", "a call must be a JSON object with a name and arguments")
    arguments = _parsed(first_of(function, "arguments", "parameters", "input") or {})
    identity = {"id": fields["id"]} if fields.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value
