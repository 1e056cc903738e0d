"""A conversation as the text that its template gives, with the place of each assistant's turn.

A prompt need not be a prefix of the whole, as some templates rewrite earlier turns. So the conversation is rendered
again with brackets around all that the assistant does not say, and its turns are sought between the brackets.
"""

import re
from bisect import bisect_left
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.text.chat.adapting import adapt
from lightning_llm.text.chat.conversations import Conversation
from lightning_llm.text.chat.messages import IMAGE, Message, malformed
from lightning_llm.text.chat.sandbox import Refused
from lightning_llm.text.chat.template import ANSWER_TAGS, ChatTemplate
from lightning_llm.text.tokenization.spans import ESCAPE, Rendered, Span, SpanTokenizer, any_of

_OPEN, _CLOSE = "\ufdd2", "\ufdd3"
_BRACKET = re.compile(rf"{_OPEN}|{_CLOSE}(\d+){_CLOSE}")
_RESERVED = re.compile("[\ufdd0-\ufdd3\ud800-\udfff]")
_OPENING = re.compile(rf"\A(?:\s|{IMAGE})+")
_CLOSING_REVERSED = re.compile(rf"\A(?:\s|{IMAGE[::-1]})+")
_LAYOUT = re.compile(r"\s+|</?think>")


class Renderer:
    """Renders conversations. A control token's string inside a message is escaped, for `tokenizer` to keep as text."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, tokenizer = template, template.tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        controls = {token for token in special | template.marks if len(token) > 1} - {IMAGE}
        self.tokenizer = SpanTokenizer(tokenizer, controls)
        self._controls, self._controls_in_answer = any_of(controls), any_of(controls - ANSWER_TAGS)
        self._end, self._end_ids = any_of(template.ends), template.end_ids()
        self._decode, self._image_token = tokenizer.decode, template.image_token
        self._header_ids, self._role_ids = self._role_tokens()

    def render(self, conversation: Conversation) -> Rendered:
        text, (messages, tools), notes = self._text(conversation, prompt=False)
        after = self._stretches(text, messages, tools)
        bracketed = sorted(after)
        turns: list[Span] = []
        for is_answer, run in groupby(enumerate(messages), key=lambda item: item[1]["role"] == "assistant"):
            numbers, said = zip(*run, strict=True)
            if is_answer:
                start, stop = after[bracketed[bisect_left(bracketed, numbers[0]) - 1]]
                found = self._turns(text, start, stop, len(said))
                last = said[-len(found) :]
                turns += [turn for turn, message in zip(found, last, strict=True) if message.get("weight") != 0]
                notes += _omissions(said, text[start:stop])
        if not self._end_ids:
            notes.append("no token ends the assistant's turn, so the model cannot learn to stop")
        return Rendered(text, turns, tuple(dict.fromkeys(notes)))

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The conversation so far, up to where the assistant is to speak."""
        (encoded,) = self.tokenizer.encode([Rendered(self.text(conversation, prompt=True), [])])
        return list(encoded.ids.tolist())

    def text(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """For `tokenizer`, where the places of the turns do not matter."""
        return self._text(conversation, prompt=prompt)[0]

    def turns_in(self, ids: NDArray[np.int64]) -> list[Span]:
        """The assistant's turns in ids that are already templated: from each header to an end token or another role."""
        size = len(self._header_ids)
        if not 0 < size < len(ids):
            return []
        windows = np.lib.stride_tricks.sliding_window_view(ids[:-1], size)
        starts = [self._after_space(ids, int(at) + size) for at in np.flatnonzero((windows == self._header_ids).all(1))]
        starts = [start for start in starts if start < len(ids)]
        closed = np.isin(ids, self._end_ids)
        stops = np.union1d(np.flatnonzero(closed) + 1, np.flatnonzero(np.isin(ids, self._role_ids) & ~closed))
        stops = np.append(stops, len(ids))
        return list(zip(starts, stops[stops.searchsorted(starts, "right")].tolist(), strict=True))

    def _after_space(self, ids: NDArray[np.int64], start: int) -> int:
        """The white space that ends a header falls into tokens according to what follows it."""
        space = self.template.header.removeprefix(self.template.header.rstrip())
        while space and start < len(ids) and space.startswith(piece := str(self._decode([int(ids[start])]))):
            space, start = space.removeprefix(piece), start + 1
        return start

    def _role_tokens(self) -> tuple[list[int], list[int]]:
        # Tokenised after an end token, because a tokenizer may treat the start of a text apart.
        text = "".join(self.template.ends[:1]) + self.template.header.rstrip()
        (encoded,) = self.tokenizer.encode(
            [Rendered(text, [(len(text) - len(self.template.header.strip()), len(text))])]
        )
        start, stop = (encoded.turns or [])[0]
        added = self.template.tokenizer.get_added_vocab()
        return encoded.ids[start:stop].tolist(), [added[mark] for mark in self.template.marks if mark in added]

    def _text(self, conversation: Conversation, *, prompt: bool) -> tuple[str, Conversation, list[str]]:
        messages = [
            _escaped(message, self._controls_in_answer if message["role"] == "assistant" else self._controls)
            for message in conversation.messages
        ]
        escaped = Conversation(messages, _escaped(conversation.tools, self._controls))
        # A template that writes calls may still refuse some, such as two in one turn.
        for style in dict.fromkeys([self.template.call_style, None]):
            adapted, notes = adapt(escaped, self.template, style)
            try:
                return self.template.text(*adapted, prompt=prompt), adapted, notes
            except Refused as error:
                complaint = str(error)
        raise malformed("refused by the template", complaint)

    def _stretches(self, text: str, messages: list[Message], tools: list[Any]) -> dict[int, Span]:
        """For each message by number, the stretch from its content's end to the next that is not the assistant's."""
        bracketed = {number: _bracketed(message, number) for number, message in enumerate(messages)}
        try:
            shown = self.template.text([bracketed[n] or message for n, message in enumerate(messages)], tools)
        except Refused:
            shown = ""
        pieces = _BRACKET.split(shown)
        if "".join(pieces[::2]) != text:
            raise malformed("turns not found", "the template rewrites a message that is not the assistant's")
        after, position = {}, 0
        for number, piece in zip([-1, *pieces[1::2]], pieces[::2], strict=True):
            if number is not None:
                after[int(number)] = (position, position + len(piece))
            position += len(piece)
        for number, message in bracketed.items():
            if message and number not in after:
                raise malformed("refused by the template", f"it leaves out message {number + 1} ({message['role']})")
        return after

    def _turns(self, text: str, start: int, stop: int, most: int) -> list[Span]:
        """The assistant's turns in a stretch. Several in a row may have been joined into one."""
        header = self.template.header
        opening = header if header in text[start:stop] else self.template.after_results
        if (first := text.find(opening, start, stop)) < 0:
            raise malformed("turns not found", f"the template does not open an answer with {header!r}")
        edges = [first]
        while len(edges) < most and header and (later := text.find(header, edges[-1] + len(header), stop)) >= 0:
            edges.append(later)
        starts = [first + len(opening), *(edge + len(header) for edge in edges[1:])]
        limits = [limit for _, limit in pairwise([*edges, stop])]
        return [(begin, self._turn_end(text, begin, limit)) for begin, limit in zip(starts, limits, strict=True)]

    def _turn_end(self, text: str, start: int, limit: int) -> int:
        if ends := [match.end() for match in self._end.finditer(text, start, limit)]:
            return ends[-1]
        if limit == len(text):
            return limit
        # The images that open the next question stand between the gap and its text.
        gap = text.rfind(self.template.gap.rstrip(), start, limit)
        if gap >= 0 and self._image_token is not None and self._image_token in text[gap:limit]:
            return gap
        return limit - len(commonprefix([text[start:limit][::-1], self.template.gap[::-1]]))  # noqa: RUF071


def without_reserved(value: Any) -> Any:
    """For what a model or a tool wrote, which cannot be refused: U+FFFD stands for each code that is no character."""
    if isinstance(value, dict):
        return {without_reserved(key): without_reserved(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_reserved, value))
    return _RESERVED.sub("\ufffd", value) if isinstance(value, str) else value


def _escaped(value: Any, controls: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        if reserved := _RESERVED.search(value):
            raise malformed("not text", f"U+{ord(reserved[0]):04X} is not a character")
        return controls.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], value)
    if isinstance(value, dict):
        return {_escaped(key, controls): _escaped(item, controls) for key, item in value.items()}
    return [_escaped(item, controls) for item in value] if isinstance(value, list) else value


def _bracketed(message: Message, number: int) -> Message | None:
    """The message with numbered brackets around its content. None for the assistant's, which get no brackets.

    White space stays outside, where a template can trim it, and so do images at either end, which it may move.
    An empty system prompt must stay empty.
    """
    content = message["content"]
    if message["role"] == "assistant" or (message["role"] == "system" and not content.strip()):
        return None
    rest = _OPENING.sub("", content)
    start = len(content) - len(rest) if rest else len(content.rstrip())
    stop = start + len(_CLOSING_REVERSED.sub("", rest[::-1]))
    inner = f"{_OPEN}{content[start:stop]}{_CLOSE}{number}{_CLOSE}"
    return message | {"content": content[:start] + inner + content[stop:]}


def _omissions(answers: tuple[Message, ...], text: str) -> list[str]:
    return [
        f"{what} left out by the template"
        for answer in answers
        for key, what in (("think", "reasoning"), ("content", "part of an answer"))
        if (said := answer.get(key, "").strip()) not in text and _LAYOUT.sub("", said) not in _LAYOUT.sub("", text)
    ]
