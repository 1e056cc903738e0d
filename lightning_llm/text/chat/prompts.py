"""Records as prompts to sample from, with their other fields kept for the reward functions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.data.encoding import Dropped, Example
from lightning_llm.data.sources.source import Source
from lightning_llm.text.chat.conversations import DIALOGUES, Conversation, Dialogue, Tokenised, read_dialogue
from lightning_llm.text.chat.examples import ChatEncoder, ChatOptions, refuse_images
from lightning_llm.text.chat.messages import Message, UnusableConversation, first_of, malformed
from lightning_llm.text.chat.records import as_json
from lightning_llm.text.chat.shapes.problems import known_answer
from lightning_llm.text.fields import as_ids, folded, foreign_id, names_of, other_task, starts_as_ids
from lightning_llm.text.tokenization.spans import Encoded, Rendered

_PROMPTS = (*DIALOGUES, "instruction", "prompt", "question", "query", "problem", "input")
_NO_ANSWER = "\ufdd1"
_TURN_DROPPED = "the assistant's last turn dropped"


class _Prompt(NamedTuple):
    draft: Rendered | Encoded
    shown: Any
    """What reward functions get: messages if the record has messages, else text."""
    dropped_answer: str | None = None
    messages: list[Message] | None = None
    """What was rendered, unless the record was already in the model's format."""


class PromptEncoder(ChatEncoder):
    """Examples of the prompt's ids, under `identity` since equal prompts are duplicates, and the `record` as JSON.

    That holds the `prompt` for reward functions, its `messages` for reward models, and the record's `fields`.
    `tools` take the place of a record's own.
    """

    _wanted = ("prompt",)

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: ChatOptions,
        system_prompt: str | None,
        tools: Sequence[dict[str, Any]] = (),
    ) -> None:
        super().__init__(tokenizer, options, system_prompt, tools)
        self._system_prompt, self._tools = system_prompt, list(tools)

    def fields(self, source: Source) -> Any:
        return None

    def _read(self, record: Any) -> Sequence[Dialogue]:
        """Any shape that SFT takes is read by giving it an answer, which is then taken off again."""
        if not isinstance(record, dict):
            return [read_dialogue(record, False)]
        fields = folded(record)
        prompt = first_of(fields, *_PROMPTS, "input_ids")
        if prompt is None and (empty := next((name for name in _PROMPTS if name in fields), None)):
            raise malformed("null text", f"{empty} has no text")
        if prompt is None:
            found = names_of(fields) + other_task(record)
            raise malformed(
                "no prompt", f"looked for prompt, question, problem, instruction or messages, and found {found}"
            )
        if _is_ids(prompt):
            return [read_dialogue(prompt, False)]
        asked = {"question": prompt} if prompt is fields.get("problem") else {}
        return [read_dialogue(fields | asked | {"output": _NO_ANSWER, "input_ids": None}, False)]

    def _drafts(self, record: Any, source: Source) -> list[Rendered | Encoded]:
        """The prompt, and as a second side the bytes of its JSON."""
        refuse_images(record)
        if isinstance(record, str):
            record = {"prompt": record}
        fields = dict(record) if isinstance(record, dict) else {}
        standard = self._standard(record, source) if fields else record
        (dialogue,) = self._read(standard)
        given = first_of(folded(standard), *_PROMPTS, "input_ids") if fields else record
        if self._options.rewrites_shapes and fields and not any(map(_is_answer, fields)):
            fields |= {} if (answer := known_answer(standard)) is None else {"answer": answer}
        if isinstance(dialogue, Tokenised):
            prompt = self._from_ids(dialogue)
            fields = {k: self._decoded(v) if _is_answer(k) else v for k, v in fields.items() if v is not given}
        elif self._options.templated and fields and isinstance(text := folded(standard).get("prompt"), str):
            prompt = self._from_text(text)
        else:
            assert isinstance(dialogue, Conversation)
            prompt = self._from_messages(dialogue, as_text=not isinstance(given, list | dict))
        if prompt.dropped_answer is not None and not any(map(_is_answer, fields)):
            fields["answer"] = prompt.dropped_answer
        fields = {str(key): value for key, value in fields.items() if key != "prompt"}
        apart = {} if prompt.messages is prompt.shown else {"messages": prompt.messages}
        return [prompt.draft, Encoded(as_json({"prompt": prompt.shown, "fields": fields} | apart), None)]

    def _example(self, *sides: Encoded) -> Example:
        prompt, record = sides
        excess = self._excess(len(prompt.ids))
        ids = prompt.ids[excess:].astype(self._type)
        return Example(
            {"identity": ids, "record": record.ids}, len(ids), 1, prompt.notes + ("truncated",) * bool(excess)
        )

    def _from_messages(self, conversation: Conversation, as_text: bool) -> _Prompt:
        messages = [{key: value for key, value in m.items() if key != "weight"} for m in conversation.messages]
        answers = []
        while messages and messages[-1]["role"] == "assistant":
            answers.append(messages.pop()["content"])
        dropped = next((answer for answer in answers if answer != _NO_ANSWER), None)
        if not any(message["content"].strip() for message in messages if message["role"] != "system"):
            raise UnusableConversation(Dropped("empty prompt"))
        if self._system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        ids = np.array(self._renderer.prompt_ids(Conversation(messages, self._tools or conversation.tools)), np.int64)
        draft = Encoded(ids, None, () if dropped is None else (_TURN_DROPPED,))
        return _Prompt(draft, messages[-1]["content"] if as_text else messages, dropped, messages)

    def _from_text(self, text: str) -> _Prompt:
        if not text.strip():
            raise UnusableConversation(Dropped("empty prompt"))
        bos = self._frame[0]
        return _Prompt(Rendered(text if text.startswith(bos) else bos + text, None), text)

    def _from_ids(self, dialogue: Tokenised) -> _Prompt:
        ids, dropped = self._checked(dialogue.ids), None
        if self._tokenizer.chat_template and not np.array_equal(ids[-len(self._opening) :], self._opening):
            start, stop = [(0, 0), *self._renderer.turns_in(ids)][-1]
            if stop and not str(self._tokenizer.decode(ids[stop:].tolist())).strip():
                ids, dropped = ids[:start], self._transcribe(ids[start:].tolist())
            else:
                ids = np.concatenate([ids, self._opening])
        return _Prompt(
            Encoded(ids, None, (_TURN_DROPPED,) * (dropped is not None)), self._transcribe(ids.tolist()), dropped
        )

    def _checked(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if not len(ids):
            raise UnusableConversation(Dropped("empty prompt"))
        if fatal := foreign_id(ids, self._vocabulary):
            raise UnusableConversation(fatal)
        return ids

    def _decoded(self, value: Any) -> Any:
        """Beside a prompt of ids, the answer is ids too."""
        return self._transcribe(self._checked(np.asarray(value, np.int64)).tolist()) if _is_ids(value) else value

    @cached_property
    def _opening(self) -> NDArray[np.int64]:
        """The ids with which the template hands the word to the assistant."""
        messages = [{"role": "user", "content": "?"}]
        (asked,) = self._spans.encode([Rendered(self._renderer.template.text(messages), None)])
        return np.array(self._renderer.prompt_ids(Conversation(messages, []))[len(asked.ids) :], np.int64)


def _is_answer(key: object) -> bool:
    return str(key).strip().lower() == "answer"


def _is_ids(value: Any) -> bool:
    return starts_as_ids(value) and isinstance(as_ids(value), np.ndarray)
