"""Writing as plain text what a template has no place for, so that none of a conversation is lost.

`preamble` says the same in Jinja, for exports.
"""

import json
from typing import Any

from lightning_llm.text.chat.conversations import Conversation
from lightning_llm.text.chat.messages import Message
from lightning_llm.text.chat.template import CallStyle, ChatTemplate, in_style

REASON = "as the template cannot express"
"""The words that every note of `adapt` holds, by which a run knows that it adapted a conversation."""


def adapt(
    conversation: Conversation, template: ChatTemplate, call_style: CallStyle | None
) -> tuple[Conversation, list[str]]:
    """The conversation as the template can take it, and a note for each change. Without a style, calls are text."""
    messages, tools = conversation
    notes = []
    if tools and not template.writes_tools:
        messages, tools = _with_tools_in_system(messages, tools), []
        notes.append(f"tools listed in the system prompt, {REASON} them")
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = in_style(messages, call_style) if call_style else _with_calls_as_text(messages)
        notes += [] if call_style else [f"tool calls and results written as text, {REASON} them"]
    if not template.writes_reasoning and any(message.get("think") for message in messages):
        messages = list(map(_with_reasoning_as_text, messages))
        notes.append(f"reasoning written between think tags, {REASON} it")
    if not template.writes_system and any(message["role"] == "system" for message in messages):
        messages = _as_user(messages, "system", "{}", "\n\n")
        notes.append(f"system prompt joined to the user's turn, {REASON} it")
    return Conversation(messages, tools), notes


def _with_tools_in_system(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(["You can call these tools:", "<tools>", *map(_json, tools), "</tools>"])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}".lstrip()}, *messages[1:]]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    written = []
    for message in messages:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return _as_user(written, "tool", "<tool_response>\n{}\n</tool_response>", "\n")


def _with_reasoning_as_text(message: Message) -> Message:
    if not message.get("think"):
        return message
    rest = {key: value for key, value in message.items() if key != "think"}
    return rest | {"content": f"<think>\n{message['think'].strip()}\n</think>\n\n{message['content']}"}


def _as_user(messages: list[Message], role: str, form: str, separator: str) -> list[Message]:
    """Give a role's messages to the user. They join their neighbours, since some templates insist on alternation."""
    result: list[Message] = []
    was_moved = False
    for message in messages:
        is_moved = message["role"] == role
        own = {"role": "user", "content": form.format(message["content"])} if is_moved else message
        if (is_moved or was_moved) and result and result[-1]["role"] == own["role"] == "user":
            own = own | {"content": separator.join(filter(None, [result.pop()["content"], own["content"]]))}
        result.append(own)
        was_moved = is_moved
    return result


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
