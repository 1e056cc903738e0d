"""The files that OpenAI, Google and Anthropic take for fine-tuning, or keep of a conversation."""

from collections.abc import Iterator
from typing import Any

from lightning_llm.text.chat.messages import first_of, malformed

FIELDS = (
    *("preferred_output", "non_preferred_output", "chosen_response", "rejected_response"),
    *("contents", "systeminstruction", "system_instruction", "completions"),
)
_DECLARATIONS = ("functionDeclarations", "function_declarations")


def from_openai_preference(fields: dict[str, Any]) -> dict[str, Any]:
    """Also the names under which Argilla's preference sets have their two answers."""
    for good, bad in (("preferred_output", "non_preferred_output"), ("chosen_response", "rejected_response")):
        if good in fields and bad in fields and "chosen" not in fields:
            fields = fields | {"chosen": fields[good], "rejected": fields[bad]}
    if isinstance(request := fields.get("input"), dict) and "messages" in request:
        return fields | {"input": None, "messages": request["messages"], "tools": request.get("tools")}
    return fields


def from_gemini(fields: dict[str, Any]) -> dict[str, Any]:
    """Its parts become Anthropic's blocks. Of two `completions`, that with the higher `score` is chosen."""
    if not isinstance(contents := fields.get("contents"), list) or fields.get("messages") is not None:
        return fields
    found: dict[str, Any] = {"messages": list(map(_gemini_message, contents))}
    if system := first_of(fields, "systeminstruction", "system_instruction"):
        found["system"] = _gemini_message(system)["content"] if isinstance(system, dict) else system
    if isinstance(tools := fields.get("tools"), list):
        declared = (first_of(tool, *_DECLARATIONS) or [] if isinstance(tool, dict) else [tool] for tool in tools)
        found["tools"] = [_with_lower_types(function) for group in declared for function in _as_list(group)]
    scored = [each for each in _as_list(fields.get("completions")) if isinstance(each, dict) and "completion" in each]
    if (scores := [each.get("score") for each in scored]) in ([0, 1], [1, 0]):
        worse, better = scored[:: 1 if scores == [0, 1] else -1]
        found |= {"chosen": [_gemini_message(better["completion"])], "rejected": [_gemini_message(worse["completion"])]}
    return fields | found


def from_anthropic(fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("messages", "prompt", "completion", "chosen", "rejected"):
        if isinstance(fields.get(name), list):
            found[name] = [message for turn in fields[name] for message in _messages_in(turn)]
    if isinstance(system := fields.get("system"), list) and all(_kind(block) == "text" for block in system):
        found["system"] = "\n".join(str(block.get("text") or "") for block in system)
    if isinstance(tools := fields.get("tools"), list):
        found["tools"] = list(map(_with_parameters, tools))
    return fields | found


def _gemini_message(content: Any) -> Any:
    if not isinstance(content, dict) or content.get("parts") is None:
        raise malformed("not a message", "each of contents must have a role and parts")
    role = str(content.get("role") or "user").lower()
    blocks = list(map(_block, _as_list(content["parts"])))
    return {"role": "user" if role in ("function", "tool") else role, "content": blocks}


def _block(part: Any) -> Any:
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    if isinstance(call := first_of(part, "functionCall", "function_call"), dict):
        return {"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": call.get("args")}
    if isinstance(result := first_of(part, "functionResponse", "function_response"), dict):
        identity = {"tool_use_id": result.get("id"), "name": result.get("name")}
        return {"type": "tool_result", **identity, "content": result.get("response")}
    if isinstance(file := first_of(part, "inlineData", "inline_data", "fileData", "file_data"), dict):
        kind = str(first_of(file, "mimeType", "mime_type"))
        source = {"media_type": kind, "data": file.get("data"), "url": first_of(file, "fileUri", "file_uri")}
        return {"type": kind.partition("/")[0], "source": source}
    if part.get("text") is None:
        return {"type": next(iter(part), "nothing")}
    return {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}


def _messages_in(turn: Any) -> Iterator[Any]:
    """The results of tools come inside the user's turn, and each becomes a message of its own."""
    if not isinstance(turn, dict) or not isinstance(blocks := turn.get("content"), list):
        yield turn
        return
    results = [block for block in blocks if _kind(block) == "tool_result"]
    for result in results:
        identity = {"tool_call_id": result.get("tool_use_id"), "name": result.get("name")}
        yield {"role": "tool", **identity, "content": "" if result.get("content") in (None, []) else result["content"]}
    rest = [_with_image(block) for block in blocks if _kind(block) not in ("tool_result", "redacted_thinking")]
    if rest or not results:
        yield turn | {"content": rest}


def _with_image(block: Any) -> Any:
    if _kind(block) != "image" or not isinstance(source := block.get("source"), dict):
        return block
    inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image", "image": source.get("url") or inline}


def _with_parameters(tool: Any) -> Any:
    if not isinstance(tool, dict) or "input_schema" not in tool:
        return tool
    return {key: tool[key] for key in ("name", "description") if key in tool} | {"parameters": tool["input_schema"]}


def _with_lower_types(schema: Any) -> Any:
    """Gemini writes JSON Schema's types in capitals."""
    if isinstance(schema, dict):
        return {k: v.lower() if k == "type" and isinstance(v, str) else _with_lower_types(v) for k, v in schema.items()}
    return list(map(_with_lower_types, schema)) if isinstance(schema, list) else schema


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
