"""Conversations that are one text, with the speakers' names before their turns."""

import json
import re
from typing import Any

from lightning_llm.data.values import parsed
from lightning_llm.text.chat.conversations import DIALOGUES, QUESTIONS
from lightning_llm.text.chat.messages import Message, first_of, malformed

FIELDS = ("chat", "sample")
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_GLAIVE_TURN = re.compile(r"(?:\A\s*|\n+|(?<=<\|endoftext\|>)\s*)(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE):")
_GLAIVE_ROLES = {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
# The arguments are JSON between single quotes, inside JSON.
_QUOTED_ARGUMENTS = re.compile(r"""(?<="arguments":)\s*'(.*)'(?=\s*}\s*\Z)""", re.DOTALL)


def from_hh_rlhf(fields: dict[str, Any]) -> dict[str, Any]:
    """Each side is a whole transcript, or the `prompt` is one that ends where the assistant is to speak."""
    if (prompt := _hh_messages(fields.get("prompt"))) and prompt[-1] == {"role": "assistant", "content": ""}:
        names = ("chosen", "rejected", "response", "completion")
        answers = {name: fields[name].removeprefix(" ") for name in names if isinstance(fields.get(name), str)}
        fields = fields | answers | {"prompt": prompt[:-1]}
    sides = {name: _hh_messages(fields.get(name)) for name in ("chosen", "rejected")}
    are_whole = all(side and side[-1]["role"] == "assistant" for side in sides.values())
    return fields | sides if are_whole else fields


def from_glaive(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has `system` and `chat`, and version 1 has both in `sample`. The system prompt lists the tools."""
    chat = first_of(fields, *FIELDS)
    if not isinstance(chat, str) or not _GLAIVE_TURN.match(chat) or first_of(fields, *DIALOGUES, *QUESTIONS):
        return fields
    turns = [
        (_GLAIVE_ROLES[who], said.replace("<|endoftext|>", "").strip()) for who, said in _turns(_GLAIVE_TURN, chat)
    ]
    system = turns.pop(0)[1] if turns[0][0] == "system" else str(fields.get("system") or "").strip()
    system, tools = _without_tools(system.removeprefix("SYSTEM:").strip())
    messages = [
        _glaive_answer(said) if role == "assistant" else {"role": role, "content": said} for role, said in turns
    ]
    return fields | {"messages": messages, "system": system, "tools": tools}


def _turns(speaker: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    pieces = speaker.split(text)
    return list(zip(pieces[1::2], pieces[2::2], strict=True))


def _hh_messages(text: Any) -> list[Message]:
    if not isinstance(text, str) or not (first := _HH_TURN.match(text)) or first[1] != "Human":
        return []
    return [
        {"role": "user" if who == "Human" else "assistant", "content": said} for who, said in _turns(_HH_TURN, text)
    ]


def _without_tools(system: str) -> tuple[str, list[Any]]:
    """The words of a system prompt, and the JSON objects that follow them."""
    words, brace, rest = system.partition("{")
    tools: list[Any] = []
    rest, decoder = brace + rest, json.JSONDecoder()
    while rest := rest.lstrip():
        try:
            tool, end = decoder.raw_decode(rest)
        except ValueError as error:
            raise malformed("broken tools", f"the system prompt lists a tool that is no JSON: {error}") from error
        tools, rest = [*tools, tool], rest[end:]
    return words.rstrip().removesuffix("-").rstrip(), tools


def _glaive_answer(said: str) -> Message:
    words, mark, call = said.partition("<functioncall>")
    if not mark:
        return {"role": "assistant", "content": said}
    call = _QUOTED_ARGUMENTS.sub(lambda found: found[1].replace("\\'", "'"), call.strip())
    return {"role": "assistant", "content": words.strip(), "tool_calls": [parsed(call)]}
