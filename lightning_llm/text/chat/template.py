"""Choosing a chat template, and finding out by trial how it writes a conversation.

Stock templates do not mark the assistant's turns or say what they support. So each renders a few conversations of
known words, and what stands between the words is its own.
"""

import copy
import json
import re
from collections.abc import Sequence
from datetime import date
from itertools import product, takewhile
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_llm.data.formats import read_text
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError
from lightning_llm.text.chat.messages import IMAGE, Message
from lightning_llm.text.chat.sandbox import Refused, render, render_trusted
from lightning_llm.text.tokenization.tokenizer import CORTEX_TEMPLATE, CORTEX_TOKENS, load_tokenizer

ANSWER_TAGS = frozenset({"<think>", "</think>", "<answer>", "</answer>"})
"""Tags that belong to what the assistant says, and never open or end its turn."""

REWRITING_BEGINS = "{#- lightning_llm: write as text what the template below has no place for, as in training. #}\n"
REWRITING_ENDS = "{#- lightning_llm: the template itself. #}\n"
_REWRITING = re.compile(f"{re.escape(REWRITING_BEGINS)}.*?{re.escape(REWRITING_ENDS)}", re.DOTALL)

_CHOICES = "Set chat_template to cortex, to a Jinja file, or to the name of a chat model whose template to take."
_RULES, _ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN, _THOUGHT, _TOOL, _CALL, _RESULT = (f"Zq{n}qZ" for n in range(9))
_TALK: list[Message] = [
    {"role": role, "content": word}
    for role, word in zip(("user", "assistant") * 2, (_ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN), strict=True)
]
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "x", "parameters": _SCHEMA}}]


class CallStyle(NamedTuple):
    """What a template demands of tool calls."""

    arguments_as_text: bool
    needs_ids: bool


class ChatTemplate:
    """A tokenizer's template, unmodified, with what trials show of it.

    Attributes:
        header: The text after which the assistant speaks.
        after_results: The mark that does the same after a tool's result, where no header follows one.
        ends: The marks that end an assistant's turn.
        gap: The text between an answer and the next question.
        closing: The tokenizer's EOS, which is added to each answer, if the template has no token to end one.
        marks: The tokens and tags with which it frames turns.
        call_style: None if it cannot write tool calls and their results.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: dict[str, Any] | None = None,
        image_token: str | None = None,
        *,
        adds_eos: bool = True,
        today: date | None = None,
    ) -> None:
        """With `image_token`, `<image>` in a message is written as the template writes an image, or as that token."""
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer has no chat template, as is usual for a base model. {_CHOICES}")
        self.tokenizer, self._clock = tokenizer, _clock(today)
        self._variables: dict[str, Any] = tokenizer.special_tokens_map | (options or {})
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._mark = re.compile("|".join([*map(re.escape, added), r"<[^<>\s]+>", r"\[/?[A-Z_]+\]"]))
        self.closing = ""
        self._choose_content_form(image_token)
        self._run_trials()
        if adds_eos and not self.end_ids() and tokenizer.eos_token in added:
            self.closing = str(tokenizer.eos_token)
            self._run_trials()

    def _run_trials(self) -> None:
        try:
            whole, asked, prompted = self.text(_TALK), self.text(_TALK[:1]), self.text(_TALK[:1], prompt=True)
        except Refused as error:
            raise UserError(f"The chat template fails on a plain conversation: {error}. {_CHOICES}") from error
        if not all(message["content"] in whole for message in _TALK):
            raise UserError(f"The chat template does not write the content of messages. {_CHOICES}")
        self.header = self._header(_between(whole, _ASK, _REPLY), _between(asked, _ASK), _between(prompted, _ASK))
        self.gap = _between(whole, _REPLY, _ASK_AGAIN)
        self.ends = self._ends(_between(whole, _REPLY_AGAIN))
        with_system = self._trial([{"role": "system", "content": _RULES}, *_TALK])
        self.marks = set(self._marks_in(whole + with_system))
        self.writes_system = _RULES in with_system
        self.writes_reasoning = _THOUGHT in self._trial([_TALK[0], _TALK[1] | {"think": _THOUGHT}])
        self.writes_tools = _TOOL in self._trial(_TALK[:2], _TOOLS)
        self.call_style: CallStyle | None = None
        self.writes_several_calls = False
        self.after_results = ""
        self._try_calls()

    def text(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, prompt: bool = False) -> str:
        # Templates know reasoning under several names.
        named: list[Any] = [
            m | dict.fromkeys(("reasoning_content", "thinking"), m["think"]) if "think" in m else m for m in messages
        ]
        named = [message | {"content": self._content(self._closed(message))} for message in named]
        variables: dict[str, Any] = self._variables | {"tools": list(tools) or None, "add_generation_prompt": prompt}
        try:
            template = self.tokenizer.get_chat_template(variables.pop("chat_template", None), variables["tools"])
        except ValueError as error:
            raise Refused("the tokenizer has several templates, and none is named default") from error
        template = self._clock + without_rewriting(template)
        return (render_trusted if template == CORTEX_TEMPLATE else render)(template, named, variables)

    def end_ids(self) -> list[int]:
        """The tokens at which generation must stop. The tag that closes one call may be followed by another call."""
        added = self.tokenizer.get_added_vocab()
        return [added[end] for end in self.ends if end in added and end != "</tool_call>"]

    def prints_date(self) -> bool:
        """Whether its text depends on the day, which a variable such as Llama's `date_string` may have settled."""
        talks = [(_TALK, ()), (_TALK[:2], _TOOLS), ([{"role": "system", "content": _RULES}, *_TALK], ())]
        texts = []
        for day in (date(2001, 1, 1), date(2002, 2, 2)):
            then = copy.copy(self)
            then._clock = _clock(day)
            texts.append([then._trial(*talk) for talk in talks])
        return texts[0] != texts[1]

    def _closed(self, message: Message) -> str:
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        return str(message["content"]) + self.closing * is_answer

    def _choose_content_form(self, image_token: str | None) -> None:
        """The template of an image-text model takes content as a list of parts, and some take nothing else."""
        self.image_token, self.in_parts = image_token, False
        needs_parts = _ASK not in self._trial(_TALK) or image_token is not None
        self.in_parts = True
        shown = self._trial([_TALK[0] | {"content": IMAGE + _ASK}, _TALK[1]])
        self.takes_parts = _ASK in shown and "'type'" not in shown and (image_token or "") in shown
        self.in_parts = needs_parts and self.takes_parts

    def _content(self, text: str) -> str | list[dict[str, str]]:
        if not self.in_parts:
            return text if self.image_token is None else text.replace(IMAGE, self.image_token)
        pieces = [text] if self.image_token is None else list(filter(None, re.split(f"({IMAGE})", text)))
        is_image = [piece == IMAGE and self.image_token is not None for piece in pieces]
        parts = [{"type": "image"} if i else {"type": "text", "text": p} for p, i in zip(pieces, is_image, strict=True)]
        # A message of images alone gets an empty text, since the renderer finds a message by where its text stands.
        return parts + [{"type": "text", "text": ""}] * all(is_image)

    def _trial(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        try:
            return self.text(messages, tools)
        except Refused:
            return ""

    def _marks_in(self, text: str) -> list[str]:
        return [mark for mark in self._mark.findall(text) if mark not in ANSWER_TAGS]

    def common_start(self, first: str, second: str) -> str:
        """The longest start that two texts share, never ending inside a mark."""
        atoms = (re.findall(f"{self._mark.pattern}|.", text, re.DOTALL) for text in (first, second))
        return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*atoms, strict=False)))

    def _header(self, answered: str, asked: str, prompted: str) -> str:
        """The assistant's header, from what follows a question: before its answer, at the end, and in a prompt."""
        opening = answered.rstrip(" ") if prompted == asked else self.common_start(answered, prompted)
        opening = opening.partition("<think>")[0]
        own = opening.removeprefix(self.common_start(asked, opening))
        return own if own.strip() else opening

    def _ends(self, closing: str) -> list[str]:
        eos = self.tokenizer.eos_token
        inner, last = self._marks_in(self.gap), self._marks_in(closing)
        return [str(eos)] if eos in inner else list(dict.fromkeys(last[:1] + inner[:1]))

    def _try_calls(self) -> None:
        call = {"type": "function", "function": {"name": _CALL, "arguments": {"x": "y"}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        talk = [_TALK[0], calling, {"role": "tool", "content": _RESULT}, _TALK[1]]
        for style in map(CallStyle._make, product((False, True), repeat=2)):
            styled = in_style(talk, style)
            if _CALL in (whole := self._trial(styled, _TOOLS)) and _RESULT in whole:
                self.call_style = style
                twice = [_TALK[0], calling | {"tool_calls": [call, dict(call)]}, talk[2], dict(talk[2]), _TALK[1]]
                self.writes_several_calls = bool(self._trial(in_style(twice, style), _TOOLS))
                self.after_results = "".join(self._marks_in(_between(whole, _RESULT, _REPLY))[-1:])
                after_call = self._marks_in(_between(self._trial(styled[:2], _TOOLS), _CALL))
                if not set(after_call) & set(self.ends):
                    self.ends += after_call[-1:]
                return


def without_rewriting(template: str) -> str:
    """An export's template adapts conversations for other programs. Here `adapting` does that, and counts it."""
    return _REWRITING.sub("", template)


def in_style(messages: Sequence[Message], style: CallStyle) -> list[Message]:
    """A copy of the messages with tool calls as `style` demands. Results without an id answer the calls in order."""
    styled = copy.deepcopy(list(messages))
    calls = [call for message in styled for call in message.get("tool_calls", ())]
    results = [message for message in styled if message["role"] == "tool"]
    for number, call in enumerate(calls):
        if style.arguments_as_text and not isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if style.needs_ids:
            # Mistral's templates take only ids of nine characters.
            call.setdefault("id", f"call{number:05}")
            if number < len(results):
                results[number].setdefault("tool_call_id", call["id"])
                results[number].setdefault("name", call["function"]["name"])
    return styled


def with_template(
    tokenizer: PreTrainedTokenizerBase, choice: str, options: dict[str, Any] | None = None
) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer with the chosen template, and with the special tokens that it needs."""
    template, tokens, eos = _read_choice(choice)
    changed = copy.deepcopy(tokenizer)
    changed.chat_template = template
    _add_special(changed, tokens)
    if eos is not None:
        changed.eos_token = eos
    # A model can only stop at a turn's end if that is one token.
    _add_special(changed, ChatTemplate(changed, options, adds_eos=False).ends)
    return changed


def _clock(today: date | None) -> str:
    """A macro to stand before a template, in place of transformers' `strftime_now`. Variables cannot be functions."""
    if today is None:
        return ""
    fields = {f"%{code}": today.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMprRSTuUVwWxXyYzZ"}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "deHIjmMS"}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in fields.items())
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"


def _read_choice(choice: str) -> tuple[Any, Sequence[str], str | None]:
    """The template, and the special tokens and the EOS that come with it."""
    if choice == "cortex":
        return CORTEX_TEMPLATE, CORTEX_TOKENS, CORTEX_TOKENS[0]
    if "{%" in choice or "{{" in choice:
        return choice, (), None
    path = expand_home(choice)
    try:
        if path.is_file() or path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
            return read_text(path), (), None
        donor = load_tokenizer(choice)
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(f'chat_template "{choice}" cannot be read. {_CHOICES}') from error
    if not donor.chat_template:
        raise UserError(f'chat_template "{choice}" names a tokenizer that has no template. {_CHOICES}')
    used = [token for token in donor.get_added_vocab() if token.strip() and token in str(donor.chat_template)]
    return donor.chat_template, used, None


def _add_special(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> None:
    if missing := [token for token in tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(list(missing), special_tokens=True)


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest if second is None else rest.partition(second)[0]
