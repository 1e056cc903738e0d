"""Chat and preference records as examples: ids, and which of them are trained."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.data.encoding import UNHASHED, Dropped, Example, Fatal, Outcome
from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import digest, tokenizer_digest
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.text.chat import shapes
from lightning_llm.text.chat.conversations import FIELDS, Conversation, Dialogue, Templated, read_dialogue, read_pair
from lightning_llm.text.chat.messages import IMAGE, NO_IMAGES, UnusableConversation
from lightning_llm.text.chat.records import Transcriber, question_of
from lightning_llm.text.chat.rendering import Renderer
from lightning_llm.text.chat.template import ChatTemplate
from lightning_llm.text.fields import folded, foreign_id
from lightning_llm.text.guessing import columns_hint
from lightning_llm.text.tokenization.spans import Encoded, Rendered, Span, SpanTokenizer

TruncationMode = Literal["keep_start", "keep_end", "drop"]
_PICTURE = re.compile(r"data:image/|(?!https?://).*\.(jpe?g|png|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)
_UNKNOWN_SHAPE = ("no conversation", "no pair", "no prompt", "not a message")
_T = TypeVar("_T")


@dataclass(frozen=True)
class ChatOptions:
    max_length: int
    truncation_mode: TruncationMode = "keep_start"
    templated: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    today: str | None = None
    """The date that the template prints, in ISO format."""
    adds_eos: bool = True
    rewrites_shapes: bool = True
    keeps_questions: bool = False
    """Whether a conversation also keeps what it takes to have its last answer given anew, and judged."""

    def renderer(self, tokenizer: PreTrainedTokenizerBase, image_token: str | None = None) -> Renderer:
        today = date.fromisoformat(self.today) if self.today else None
        return Renderer(
            ChatTemplate(tokenizer, self.chat_template_kwargs, image_token, adds_eos=self.adds_eos, today=today)
        )


class ChatEncoder(ABC):
    """Reads each record as one or more dialogues, renders and tokenises them, and lets a task make its example."""

    separator = None
    _wanted: tuple[str, ...] = ("prompt", "completion")
    """The names to offer `columns` for."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: ChatOptions, *settings: object) -> None:
        self.key = digest(type(self).__name__, tokenizer_digest(tokenizer), tokenizer.chat_template, options, settings)
        self._tokenizer, self._options = tokenizer, options
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._type = np.uint16 if self._vocabulary <= 2**16 else np.uint32

    def fields(self, source: Source) -> tuple[str, ...]:
        return shapes.FIELDS if self._options.rewrites_shapes else FIELDS

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        drafts: list[list[Rendered | Encoded] | Outcome] = []
        for value in values:
            # A fatal record ends the run, so no time goes into those behind it.
            is_over = bool(drafts) and isinstance(drafts[-1], Fatal)
            drafts.append(drafts[-1] if is_over else _attempt(partial(self._drafts, value, source)))
        texts = [side for sides in drafts if isinstance(sides, list) for side in sides if isinstance(side, Rendered)]
        tokenised = iter(self._spans.encode(texts) if texts else ())
        outcomes: list[Outcome] = []
        for value, sides in zip(values, drafts, strict=True):
            if isinstance(sides, list):
                encoded = [next(tokenised) if isinstance(side, Rendered) else side for side in sides]
                outcomes.append(_attempt(partial(self._example_of, value, encoded, source)))
            else:
                outcomes.append(self._with_hint(sides, value))
        return outcomes

    @abstractmethod
    def _read(self, record: Any) -> Sequence[Dialogue]: ...

    @abstractmethod
    def _example(self, *sides: Encoded) -> Example: ...

    def _example_of(self, record: Any, sides: Sequence[Encoded], source: Source) -> Example:
        return self._example(*sides)

    @cached_property
    def _renderer(self) -> Renderer:
        """The renderer is built on first use, since records that bring their own labels need no template."""
        return self._options.renderer(self._tokenizer)

    @cached_property
    def _transcribe(self) -> Transcriber:
        return Transcriber(self._tokenizer)

    @cached_property
    def _spans(self) -> SpanTokenizer:
        return self._renderer.tokenizer if self._tokenizer.chat_template else SpanTokenizer(self._tokenizer, ())

    def _drafts(self, record: Any, source: Source) -> list[Rendered | Encoded]:
        refuse_images(record)
        return [self._draft(dialogue) for dialogue in self._read(self._standard(record, source))]

    def _standard(self, record: Any, source: Source) -> Any:
        return shapes.standard(record, source, self._options.templated) if self._options.rewrites_shapes else record

    def _with_hint(self, outcome: Outcome, record: Any) -> Outcome:
        if not isinstance(outcome, Malformed) or outcome.reason not in _UNKNOWN_SHAPE:
            return outcome
        return outcome._replace(detail=outcome.detail + columns_hint(record, *self._wanted))

    def _draft(self, dialogue: Dialogue) -> Rendered | Encoded:
        if isinstance(dialogue, Conversation):
            if not any(message["role"] == "assistant" for message in dialogue.messages):
                raise UnusableConversation(Dropped("no assistant turn"))
            return self._renderer.render(dialogue)
        if isinstance(dialogue, Templated):
            return self._framed(dialogue)
        ids, trained = dialogue
        if fatal := foreign_id(ids, self._vocabulary):
            raise UnusableConversation(fatal)
        if trained is None:
            return Encoded(ids, None)
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()
        return Encoded(ids, list(zip(edges[::2], edges[1::2], strict=True)))

    def _framed(self, templated: Templated) -> Rendered:
        """Finished text with the tokenizer's BOS, if it adds one, and an EOS, unless the text has its own."""
        text, start = templated
        bos, eos, specials = self._frame
        opening = "" if text.startswith(bos) else bos
        text = opening + text + ("" if text.rstrip().endswith(specials) else eos)
        return Rendered(text, None if start is None else [(len(opening) + start, len(text))])

    @cached_property
    def _frame(self) -> tuple[str, str, tuple[str, ...]]:
        tokenizer = self._tokenizer
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        eos = str(tokenizer.eos_token or "")
        ends = self._renderer.template.ends if tokenizer.chat_template else []
        return str(tokenizer.bos_token) if adds_bos else "", eos, (eos, *ends)

    def _turns(self, side: Encoded) -> list[Span]:
        turns = self._renderer.turns_in(side.ids) if side.turns is None else side.turns
        if not turns:
            raise UnusableConversation(Dropped("no assistant turn"))
        return turns

    def _excess(self, length: int) -> int:
        """The tokens to cut from a sequence."""
        if length > self._options.max_length and self._options.truncation_mode == "drop":
            raise UnusableConversation(Dropped("too long", f"{length:,} tokens"))
        return max(length - self._options.max_length, 0)

    def _cut(self, ids: NDArray[np.int64], turns: list[Span], start: int) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """At most `max_length` ids from `start`, and for each whether it is trained. The first never is."""
        trained = np.zeros(len(ids), np.uint8)
        for begin, end in turns:
            trained[max(begin, start + 1) : end] = 1
        kept = slice(start, start + self._options.max_length)
        if not trained[kept].any():
            cut = len(ids) > self._options.max_length
            raise UnusableConversation(
                Dropped("no label within max_length", f"{len(ids):,} tokens") if cut else Dropped("no label")
            )
        return ids[kept].astype(self._type), trained[kept]


class ConversationEncoder(ChatEncoder):
    """Examples of `input_ids` and `trained`. Each trained token is a target."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: ChatOptions, mask_prompt: bool, last_turn_only: bool
    ) -> None:
        super().__init__(tokenizer, options, mask_prompt, last_turn_only)
        self._mask_prompt, self._last_turn_only = mask_prompt, last_turn_only

    def _read(self, record: Any) -> Sequence[Dialogue]:
        dialogue = read_dialogue(record, self._options.templated)
        if isinstance(dialogue, Conversation):
            answers = [message for message in dialogue.messages if message["role"] == "assistant"]
            if answers and not any(a["content"].strip() or a.get("think") or "tool_calls" in a for a in answers):
                raise UnusableConversation(Dropped("empty answer"))
        return [dialogue]

    def _example_of(self, record: Any, sides: Sequence[Encoded], source: Source) -> Example:
        return self._with_question(self._example(*sides), record, sides[0], source)

    def _with_question(self, example: Example, record: Any, side: Encoded, source: Source) -> Example:
        if not self._options.keeps_questions:
            return example
        (dialogue,) = self._read(self._standard(record, source))
        turns = self._renderer.turns_in(side.ids) if side.turns is None else side.turns
        start = len(side.ids) - example.length if self._options.truncation_mode == "keep_end" else 0
        question = question_of(record, dialogue, side.ids, turns, (start, start + example.length), self._transcribe)
        return example._replace(columns={**example.columns, UNHASHED: question})

    def _example(self, *sides: Encoded) -> Example:
        (side,) = sides
        turns = self._turns(side) if self._mask_prompt else [(0, len(side.ids))]
        excess = self._excess(len(side.ids))
        start = excess if self._options.truncation_mode == "keep_end" else 0
        ids, trained = self._cut(side.ids, turns[-1:] if self._last_turn_only else turns, start)
        notes = side.notes + ("truncated",) * bool(excess)
        return Example({"input_ids": ids, "trained": trained}, len(ids), int(trained.sum()), notes)


class PairEncoder(ChatEncoder):
    """Examples of `chosen` and `rejected` ids, each with its `_trained`, and the `shared` length of their prompt.

    A pair is one target, and its prompt counts once towards its length.
    """

    _wanted: tuple[str, ...] = ("prompt", "chosen", "rejected")

    def _read(self, record: Any) -> Sequence[Dialogue]:
        return read_pair(record, self._options.templated)

    def _example(self, *sides: Encoded) -> Example:
        if np.array_equal(sides[0].ids, sides[1].ids):
            raise UnusableConversation(Dropped("equal sides"))
        common = _common_length(sides[0].ids, sides[1].ids)
        # A turn that both sides have in common is part of the prompt.
        answers = [[turn for turn in self._turns(side) if turn[1] > common] for side in sides]
        if not all(answers):
            raise UnusableConversation(Dropped("no answer on one side", "the sides differ in no turn of the assistant"))
        prompt = min(turns[0][0] for turns in answers)
        excess = self._excess(max(len(side.ids) for side in sides))
        start = min(excess, max(prompt - 1, 0)) if self._options.truncation_mode == "keep_end" else 0
        cut = [self._cut(side.ids, turns, start) for side, turns in zip(sides, answers, strict=True)]
        (chosen, chosen_trained), (rejected, rejected_trained) = cut
        if np.array_equal(chosen, rejected):
            raise UnusableConversation(Dropped("equal sides within max_length"))
        # Each side keeps the prompt's last token, which predicts its first.
        shared = max(min(common, prompt - 1) - start, 0)
        columns = {"chosen": chosen, "chosen_trained": chosen_trained, "shared": np.array([shared], np.int64)}
        columns |= {"rejected": rejected, "rejected_trained": rejected_trained}
        notes = [*sides[0].notes, *sides[1].notes, *["truncated"] * bool(excess)]
        notes += ["sides with different prompts"] * (common < prompt)
        return Example(columns, len(chosen) + len(rejected) - shared, 1, tuple(dict.fromkeys(notes)))


def refuse_images(record: Any) -> None:
    """Trained without its image, a record would teach the model to guess."""
    fields = folded(record) if isinstance(record, dict) else {}
    for name in ("images", "image"):
        given = fields.get(name)
        if not (isinstance(given, list | dict | bytes | str) and given):
            continue
        # A bare `image` may be a web page's thumbnail, or the name of a container.
        is_file = _PICTURE.match(given.strip()) if isinstance(given, str) else True
        if name == "images" or is_file or IMAGE in str(fields):
            raise UnusableConversation(
                Fatal(f"this record has images. {NO_IMAGES}: set processor, or remove the field {name}.")
            )


def _attempt(work: Callable[[], _T]) -> _T | Dropped | Malformed | Fatal:
    try:
        return work()
    except UnusableConversation as error:
        return error.outcome
    except UserError as error:
        return Fatal(str(error))
    except RecursionError:
        return Malformed("nested too deeply")


def _common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())
