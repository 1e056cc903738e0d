"""Telling the shapes of chat and preference records apart."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.dataset import IGNORE
from lightning_llm.data.formats import Malformed
from lightning_llm.text.chat.messages import (
    Message,
    UnusableConversation,
    as_text,
    first_of,
    malformed,
    read_messages,
    read_tools,
)
from lightning_llm.text.fields import as_ids, folded, names_of, other_task, starts_as_ids

DIALOGUES = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "input")
ANSWERS = ("output", "completion", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_MASKS = ("completion_mask", "assistant_masks")
FIELDS = (
    *(*DIALOGUES, *QUESTIONS, *ANSWERS, *_MASKS),
    *(*_SYSTEMS, "context", "history", "tools", "functions", "chosen", "rejected", "text", "input_ids", "labels"),
    *("images", "image"),
)
_TEMPLATED = "If the text is already in the model's format, set templated"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


class Templated(NamedTuple):
    """Text in the model's own format. Without `answer_start`, the role tokens tell where the answers are."""

    text: str
    answer_start: int | None = None


class Tokenised(NamedTuple):
    """Ids in the model's own format. Without `trained`, the role tokens tell where the answers are."""

    ids: NDArray[np.int64]
    trained: NDArray[np.bool_] | None = None


Dialogue = Conversation | Templated | Tokenised


def read_dialogue(record: Any, templated: bool) -> Dialogue:
    """A record for SFT. With `templated`, plain strings are not turns but finished text."""
    if starts_as_ids(record):
        return Tokenised(_ids(record))
    if isinstance(record, list):
        return Conversation(read_messages(record, "user", "the record"), [])
    fields = folded(record) if isinstance(record, dict) else {"text": record}
    if fields.get("input_ids") is not None:
        return _tokenised(fields)
    answer = first_of(fields, *ANSWERS)
    if templated and isinstance(prompt := fields.get("prompt"), str) and not isinstance(answer, list | dict):
        return Templated(prompt + as_text(answer, "the completion"), len(prompt))
    if (dialogue := first_of(fields, *DIALOGUES)) is not None:
        messages = read_messages(dialogue, "user", "the conversation")
        if answer is not None and messages and messages[-1]["role"] != "assistant":
            messages += read_messages(answer, "assistant", "the answer")
        return _conversation(fields, messages)
    if fields.keys() & QUESTIONS and fields.keys() & ANSWERS:
        return _conversation(fields, _prompt(fields) + read_messages(answer, "assistant", "the answer"))
    if templated and "text" in fields:
        return Templated(as_text(fields["text"], "the record"))
    hint = other_task(fields) + f". {_TEMPLATED}" * ("text" in fields)
    wanted = "messages, conversations, instruction and output, or prompt and completion"
    raise malformed("no conversation", f"looked for {wanted}, and found {names_of(fields)}{hint}")


def read_pair(record: Any, templated: bool) -> tuple[Dialogue, Dialogue]:
    """The chosen and the rejected side of a record for DPO, each with its prompt."""
    fields = folded(record) if isinstance(record, dict) else {}
    if not {"chosen", "rejected"} <= fields.keys():
        found = names_of(fields) if isinstance(record, dict) else f"a {type(record).__name__}"
        hint = "" if fields.keys() & {"chosen", "rejected"} else other_task(record)
        raise malformed("no pair", f"looked for chosen and rejected, and found {found}{hint}")
    chosen, rejected = fields["chosen"], fields["rejected"]
    if starts_as_ids(chosen) or starts_as_ids(rejected):
        return Tokenised(_ids(chosen)), Tokenised(_ids(rejected))
    if templated and isinstance(chosen, str) and isinstance(rejected, str):
        if isinstance(prompt := fields.get("prompt"), str):
            return Templated(prompt + chosen, len(prompt)), Templated(prompt + rejected, len(prompt))
        if not fields.keys() & {*DIALOGUES, *QUESTIONS}:
            start = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
            return Templated(chosen, start), Templated(rejected, start)
    return _side(fields, "chosen"), _side(fields, "rejected")


def _side(fields: dict[str, Any], name: str) -> Conversation:
    messages = read_messages(fields[name], "assistant", name)
    opens_with_question = bool(messages) and messages[0]["role"] in ("system", "user")
    # Some sets give a prompt beside whole conversations, which then repeat it.
    if opens_with_question:
        return _conversation(fields, messages)
    if (dialogue := first_of(fields, *DIALOGUES)) is not None:
        return _conversation(fields, _as_context(read_messages(dialogue, "user", "the conversation")) + messages)
    if not fields.keys() & QUESTIONS:
        raise malformed("no prompt", f"found {names_of(fields)}. {_TEMPLATED}")
    return _conversation(fields, _prompt(fields) + messages)


def _prompt(fields: dict[str, Any]) -> list[Message]:
    """Alpaca's `history` is trained on, as LLaMA-Factory does. TRL's `prompt` is only context."""
    main = [name for name in QUESTIONS if name in fields and name != "input"]
    question = first_of(fields, *main or ["input"])
    if isinstance(question, list | dict):
        return _as_context(read_messages(question, "user", "the prompt"))
    lines = [as_text(question, "the prompt")]
    # Beside an instruction, `prompt` is a formatted copy of it, but a question is the task itself.
    asked = first_of(fields, "question", "query") if fields.get("instruction") is not None else None
    if isinstance(asked, str) and asked not in lines[0] and asked != fields.get("input"):
        lines.append(asked)
    if main and fields.get("input") is not None:
        lines.append(as_text(fields["input"], "the input"))
    # Dolly's answers rest on a passage under this name.
    if (context := fields.get("context")) is not None:
        lines += [as_text(passage, "the context") for passage in (context if isinstance(context, list) else [context])]
    return [*_history(fields.get("history") or []), {"role": "user", "content": "\n".join(filter(None, lines))}]


def _history(history: Any) -> list[Message]:
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        return read_messages(history, "user", "the history")
    if not isinstance(history, list) or not all(isinstance(item, list) and len(item) == 2 for item in history):
        raise malformed("broken history", "history must be a list of [question, answer]")
    return [
        {"role": role, "content": as_text(text, "the history")}
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _conversation(fields: dict[str, Any], messages: list[Message]) -> Conversation:
    if (system := first_of(fields, *_SYSTEMS)) and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": as_text(system, "the system prompt")}, *messages]
    return Conversation(messages, read_tools(first_of(fields, "tools", "functions")))


def _tokenised(fields: dict[str, Any]) -> Tokenised:
    ids = _ids(fields["input_ids"])
    if (marks := first_of(fields, "labels", *_MASKS)) is None:
        return Tokenised(ids)
    marks, has_labels = _ids(marks), fields.get("labels") is not None
    trained = marks != (IGNORE if has_labels else 0)
    if len(marks) != len(ids) or (has_labels and (marks != ids)[trained].any()):
        raise malformed("broken labels", "labels must be input_ids, unshifted, with -100 where there is no loss")
    return Tokenised(ids, trained)


def _ids(value: Any) -> NDArray[np.int64]:
    if isinstance(ids := as_ids(value), Malformed):
        raise UnusableConversation(ids)
    return np.asarray(ids, np.int64)
