"""Hermes' and xLAM's tool calls as calls, so that each model's template writes them in its own way."""

import re
from collections.abc import Iterator
from typing import Any

from lightning_llm.data.values import parsed
from lightning_llm.text.chat.conversations import ANSWERS, DIALOGUES
from lightning_llm.text.chat.messages import Message, first_of, read_messages

FIELDS = ("answers",)
_TAGS = ("tools", "tool_call", "tool_response")
# Some of Hermes' records have a backslash and an n where a line break was meant.
_BLOCKS = {tag: re.compile(rf"<{tag}>(?:\s|\\n)*+([\[{{].*?)(?:\\n)*</{tag}>(?:\\n)*", re.DOTALL) for tag in _TAGS}
_ON_THE_FORMAT = re.compile(rf"</?({'|'.join(_TAGS)})>|pydantic model|available tools:|\A\s*\{{|\A\W*Example:\s*\Z")
_SCHEMA_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_SCHEMA_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def from_hermes(fields: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT with tags in the text, known by a system prompt that lists tools between `<tools>` tags."""
    name = next((name for name in DIALOGUES if isinstance(fields.get(name), list) and fields[name]), "")
    if not name or "</tools>" not in str(fields[name][0]) or not (name == "conversations" or fields.get("tools")):
        return fields
    system, *turns = read_messages(fields[name], "user", "the conversation")
    listed = [tool for block in _BLOCKS["tools"].findall(system["content"]) for tool in _tools_in(block)]
    if system["role"] != "system" or not listed or not all(isinstance(tool, dict) for tool in listed):
        return fields
    messages = [message for turn in turns for message in _without_tags(turn)]
    tools = fields.get("tools") or listed
    return fields | {name: messages, "system": _without_instructions(system["content"]), "tools": tools}


def from_xlam(fields: dict[str, Any]) -> dict[str, Any]:
    """A `query`, its `tools`, and the calls under `answers`."""
    calls, tools = parsed(fields.get("answers")), fields.get("tools")
    if not isinstance(calls, list) or not isinstance(tools, list) or first_of(fields, *ANSWERS, *DIALOGUES):
        return fields
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    return fields | {"output": answer, "tools": list(map(_with_schema, tools))}


def _tools_in(block: str) -> list[Any]:
    """One list, or an object on each line."""
    return whole if isinstance(whole := parsed(block), list) else list(map(parsed, block.strip().splitlines()))


def _without_instructions(system: str) -> str:
    """A system prompt without its listing and its sentences on the tags, in place of which the template has its own."""
    for block in _BLOCKS.values():
        system = block.sub("\n", system)
    sentences = re.split(r"(?<=[.!?])(?=\s)|(?=\n)", system)
    return "".join(each for each in sentences if each.strip() and not _ON_THE_FORMAT.search(each)).strip()


def _without_tags(turn: Message) -> Iterator[Message]:
    text = turn["content"]
    if turn["role"] == "assistant" and (calls := _BLOCKS["tool_call"].findall(text)):
        yield turn | {"content": _BLOCKS["tool_call"].sub("", text).strip(), "tool_calls": list(map(parsed, calls))}
    elif turn["role"] == "tool" or text.lstrip().startswith("<tool_response>"):
        for piece in filter(None, map(str.strip, re.split(r"</?tool_response>", text))):
            result = parsed(piece)
            is_wrapped = isinstance(result, dict) and result.keys() - {"tool_call_id"} == {"name", "content"}
            yield {"role": "tool", **(result if is_wrapped else {"content": piece})}
    else:
        yield turn


def _with_schema(tool: Any) -> Any:
    """xLAM lists parameters by name with Python's types, as `List[int]` or `str, optional`. Templates want a schema."""
    given = tool.get("parameters") if isinstance(tool, dict) else None
    if not isinstance(given, dict) or not all(isinstance(each, dict) for each in given.values()):
        return tool
    kinds = {name: str(each.get("type")).lower() for name, each in given.items()}
    properties = {
        name: each | {"type": _SCHEMA_TYPES.get(re.split(r"\W", kinds[name])[0], each.get("type"))}
        for name, each in given.items()
    }
    required = [name for name, each in given.items() if "optional" not in kinds[name] and "default" not in each]
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}
