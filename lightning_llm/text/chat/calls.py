"""A model's calls of tools: reading them from what it wrote, and writing their results after them.

Each family spells a call in its own way. So its template renders calls of known words, and what stands between the
words tells how to read any other.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_llm.errors import UserError
from lightning_llm.text.chat.conversations import Conversation
from lightning_llm.text.chat.messages import Message, UnusableConversation
from lightning_llm.text.chat.rendering import Renderer, without_reserved
from lightning_llm.text.tokenization.spans import ESCAPE, Rendered, any_of

_ASK, _REPLY, _NAME, _OTHER, _KEY, _LATER_KEY, _VALUE, _RESULT = (f"Zq{n}qZ" for n in range(8))
_NUMBER = 7316
_WORD = r"\s*([\w.-]+)"
_JSON = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None
    """None if they cannot be read."""

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments or {}}}


class _Listing(NamedTuple):
    """Arguments that are no JSON. After the name: start key `assign` value `between` key `assign` value `end`."""

    start: str
    assign: str
    between: str
    end: str
    quotes: tuple[str, str]
    """What stands around a value that is text."""
    bare: str
    """What stands before any other value."""


class CallFormat:
    """`schemas` describe the tools, and tell which arguments are text. One of the `stops` ends each turn."""

    def __init__(self, renderer: Renderer, schemas: Sequence[dict[str, Any]], stops: Sequence[int]) -> None:
        self._renderer, self._template = renderer, renderer.template
        self._parameters = {each["function"]["name"]: each["function"]["parameters"]["properties"] for each in schemas}
        added = self._template.tokenizer.added_tokens_decoder
        self._end = any_of([added[token].content for token in stops if token in added])
        example = Call(_NAME, {_KEY: 'a "b", c', _LATER_KEY: [1, 2]})
        try:
            self._learn()
            is_understood = self.read(self._turn([example]))[1] == [example] and self.results([example], ["a"])
        except (UnusableConversation, ValueError, IndexError):
            is_understood = False
        if not is_understood:
            raise UserError(
                "tools is set, but the calls that the chat template writes cannot be read back. "
                "Set chat_template to that of another model, such as Qwen's."
            )

    def read(self, text: str) -> tuple[str, list[Call]]:
        """What one turn says before its calls, and those. `text` has its special tokens. Reasoning calls nothing."""
        thought, tag, said = text.rpartition("</think>")
        if (first := self._first.search(said.partition("<think>")[0])) is None:
            return text, []
        return thought + tag + said[: first.start()], list(self._calls_from(first, said))

    def results(self, calls: Sequence[Call], results: Sequence[str]) -> list[int]:
        """The ids from the token that ended a turn of calls up to the assistant's next word."""
        # The turn's own ids stay as they were sampled, so only its place in the text matters.
        marked = [Call(call.name, {_KEY: _VALUE}) for call in calls]
        answers = [
            {"role": "tool", "name": call.name, "content": without_reserved(result)}
            for call, result in zip(marked, results, strict=True)
        ]
        text = self._text([_calling(marked), *answers], prompt=True)
        rest = text.split(_VALUE, len(calls))[-1]
        if (end := self._end.search(rest)) is None:
            raise ValueError("no token ends a turn of calls")
        # With that token, since a tokenizer may treat the start of a text apart.
        (encoded,) = self._renderer.tokenizer.encode([Rendered(rest[end.start() :], [])])
        return list(encoded.ids[1:].tolist())

    def _text(self, messages: list[Message], prompt: bool = False) -> str:
        return self._renderer.text(Conversation([{"role": "user", "content": _ASK}, *messages], []), prompt=prompt)

    def _turn(self, calls: Sequence[Call]) -> str:
        """What the assistant writes to make these calls."""
        calling, plain = (self._text([each]) for each in (_calling(calls), {"role": "assistant", "content": _REPLY}))
        return calling.removeprefix(self._template.common_start(calling, plain)).replace(ESCAPE, "")

    def _learn(self) -> None:
        numbers = Call(_NAME, {_KEY: _NUMBER, _LATER_KEY: _NUMBER})
        before, after = self._turn([numbers]).rpartition("</think>")[2].split(_NAME)[-2:]
        self._first = re.compile(_loose(before) + _WORD if before.strip() else rf"\A{_WORD}(?=\s*\{{)")
        self._listing = None if _json_arguments(after) == numbers.arguments else self._learn_listing(after)
        self._later = None
        if self._template.call_style is None or self._template.writes_several_calls:
            gap = self._turn([numbers, Call(_OTHER, {})]).rpartition(_OTHER)[0].rpartition(str(_NUMBER))[2]
            # A gap may hold an id too, so only what opens both calls is sought.
            if (opening := commonprefix([before[::-1], gap[::-1]])[::-1]).strip():  # noqa: RUF071
                self._later = re.compile(rf"(?s:.*?){_loose(opening)}{_WORD}")
            elif gap and (form := self._listing):
                self._later = re.compile(rf"\s*{_loose(gap.removeprefix(form.end))}{_WORD}(?={_loose(form.start)})")

    def _learn_listing(self, after: str) -> _Listing:
        words = any_of([_KEY, _LATER_KEY, str(_NUMBER), _VALUE])
        start, of_number, between, _, end = words.split(after)
        quoted = words.split(self._turn([Call(_NAME, {_KEY: _VALUE, _LATER_KEY: _VALUE})]).rpartition(_NAME)[2])
        assign = commonprefix([of_number, quoted[1]])  # noqa: RUF071
        quotes = quoted[1].removeprefix(assign), quoted[2].removesuffix(between)
        # The list ends with the first character in which its end differs from the step to another key.
        end = end[: len(commonprefix([end, between])) + 1]  # noqa: RUF071
        return _Listing(start, assign, between, end, quotes, of_number.removeprefix(assign))

    def _calls_from(self, match: re.Match[str] | None, text: str) -> Iterator[Call]:
        while match is not None:
            try:
                arguments, stop = self._arguments(match[1], text, match.end())
            except (ValueError, RecursionError):
                arguments, stop = None, match.end()
            yield Call(match[1], arguments)
            match = self._later and self._later.match(text, stop)

    def _arguments(self, name: str, text: str, start: int) -> tuple[dict[str, Any], int]:
        """Those that follow a call's name, and the place at which they end."""
        if self._listing is not None:
            return _listed_arguments(self._listing, text, start, self._parameters.get(name, {}))
        if (opening := re.compile(r"[{}]").search(text, start)) is None or opening[0] == "}":
            return {}, start
        return _JSON.raw_decode(text, opening.start())


def _calling(calls: Sequence[Call]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call.as_message_part() for call in calls]}


def _loose(text: str) -> str:
    """A pattern for a text, with any amount of white space between its parts."""
    return r"\s*".join(map(re.escape, re.findall(r"<[^<>\s]*>|\w+|\S", text)))


def _json_arguments(text: str) -> Any:
    with suppress(ValueError):
        return _JSON.raw_decode(text, text.index("{"))[0]
    return None


def _listed_arguments(form: _Listing, text: str, at: int, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    arguments: dict[str, Any] = {}
    key = re.compile(rf"\s*{_loose(form.start)}{_WORD}{re.escape(form.assign)}").match(text, at)
    follows = rf"{re.escape(form.between)}{_WORD}{re.escape(form.assign)}"
    while key is not None:
        is_quoted = bool(form.quotes[0]) and text.startswith(form.quotes[0], key.end())
        opening, closing = form.quotes if is_quoted else (form.bare, "")
        ending = re.compile(rf"{re.escape(closing)}(?:{follows}|{re.escape(form.end)})")
        if (stop := ending.search(text, key.end() + len(opening))) is None:
            raise ValueError("an argument has no end")
        given = text[key.end() + len(opening) : stop.start()]
        is_text = is_quoted or parameters.get(key[1], {}).get("type") == "string"
        arguments[key[1]] = _unescaped(given, closing) if is_text else _value(given)
        key, at = stop if stop[1] else None, stop.end()
    return arguments, at


def _unescaped(text: str, quote: str) -> str:
    """Between Python's own quotes, a backslash may stand for a quote or a line break."""
    found = _value(f"{quote}{text}{quote}") if quote in ("'", '"') and "\\" in text else text
    return found if isinstance(found, str) and found != f"{quote}{text}{quote}" else text


def _value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text.strip())
    return text
