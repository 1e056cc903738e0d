"""Conversations with images as examples, and those as the inputs of a model."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.formats import file_kind
from lightning_llm.data.formats.tags import Tagged
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, one_line
from lightning_llm.images.processing import Images
from lightning_llm.images.reading import Picture, Unreadable, content_digest, read_image
from lightning_llm.images.records import Illustrated, illustrated
from lightning_llm.text.chat.conversations import Conversation, Dialogue
from lightning_llm.text.chat.examples import ChatOptions, ConversationEncoder
from lightning_llm.text.chat.messages import IMAGE, UnusableConversation, malformed
from lightning_llm.text.chat.rendering import Renderer
from lightning_llm.text.tokenization.spans import Encoded, Rendered, Span

IMAGE_COLUMNS = ("identity", "pictures", "picture_sizes")


class ImageOptions(NamedTuple):
    tokens_per_image: int | None
    image_tags: str | None
    image_path: str
    max_image_pixels: int


class ImageEncoder(ConversationEncoder):
    """Adds `identity`, `pictures`, of paths or files end to end, and `picture_sizes`, which are negative for paths."""

    def __init__(
        self, images: Images, own: ImageOptions, options: ChatOptions, mask_prompt: bool, last_turn_only: bool
    ) -> None:
        super().__init__(images.processor.tokenizer, options, mask_prompt, last_turn_only)
        self.key = digest(self.key, images.files, tuple(own))
        self._images, self._own = images, own

    def tags_of(self, file: Path) -> Path | None:
        if self._own.image_tags is None:
            return None
        stem = file.name[: len(file.name) - len(file_kind(file.name))]
        return file.parent / os.path.expanduser(self._own.image_tags).replace("{stem}", stem)  # noqa: PTH111

    def locate(self, value: Any, folder: str, source: Source) -> tuple[Illustrated, list[str]]:
        try:
            record = self._standard(value.record if isinstance(value, Tagged) else value, source)
        except UnusableConversation as fault:
            return Illustrated(value, [], fault=fault), []
        except RecursionError:
            return Illustrated(value, [], fault=malformed("nested too deeply")), []
        value = value._replace(record=record) if isinstance(value, Tagged) else record
        return illustrated(value, folder, self._own.image_path)

    def _with_hint(self, outcome: Outcome, record: Illustrated) -> Outcome:
        return super()._with_hint(outcome, record.record)

    @cached_property
    def _renderer(self) -> Renderer:
        return self._options.renderer(self._tokenizer, self._images.token)

    def _drafts(self, record: Illustrated, source: Source) -> list[Rendered | Encoded]:
        if record.fault:
            raise record.fault
        (dialogue,) = self._read(record.record)
        draft = self._draft(_with_marks(dialogue, len(record.pictures)))
        draft = draft._replace(notes=draft.notes + ("no image_tags file beside its data",) * bool(record.absent_tags))
        expansions = list(map(self._ids_of, record.pictures))
        if isinstance(draft, Encoded):
            ids = np.asarray(draft.ids).tolist()
            places = [(at, at + 1) for at, token in enumerate(ids) if token == self._images.token_id]
            _require_count(len(places), record)
            pieces, turns = _spliced(ids, places, expansions, draft.turns)
            return [draft._replace(ids=np.concatenate(pieces).astype(np.int64), turns=turns)]
        size, starts = len(self._images.token), accumulate(map(len, draft.text.split(self._images.token)[:-1]))
        places = [(start + number * size, start + (number + 1) * size) for number, start in enumerate(starts)]
        _require_count(len(places), record)
        # Expansions go in as text, since the processor lets their line breaks join those around them.
        texts = [self._tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in expansions]
        pieces, turns = _spliced(draft.text, places, texts, draft.turns)
        return [draft._replace(text="".join(pieces), turns=turns)]

    def _example_of(self, record: Illustrated, sides: Sequence[Encoded], source: Source) -> Example:
        side, feature = self._opened(record, *sides), self._images.feature_id
        example = self._with_question(self._example(side), record.record, side, source)
        is_feature = example.columns["input_ids"] == feature
        if is_feature.sum() != (sides[0].ids == feature).sum():
            raise UnusableConversation(Dropped("image cut by max_length", f"{len(sides[0].ids):,} tokens"))
        if not (trained := example.columns["trained"] & ~is_feature).any():
            raise UnusableConversation(Dropped("no label"))
        stored = [each if isinstance(each, bytes) else os.fsencode(each) for each in record.pictures]
        signs = [1 if isinstance(each, bytes) else -1 for each in record.pictures]
        columns = {"trained": trained, "pictures": np.frombuffer(b"".join(stored), np.uint8)}
        columns["picture_sizes"] = np.array(signs, np.int64) * np.array(list(map(len, stored)), np.int64)
        # Where an image lies must not decide what is a duplicate, or what is held out.
        content = [example.columns["input_ids"].tobytes(), trained.tobytes(), *map(content_digest, record.pictures)]
        columns["identity"] = np.frombuffer(hashlib.sha256(b"".join(content)).digest(), np.uint8)
        return example._replace(columns={**example.columns, **columns}, targets=int(trained.sum()))

    def _opened(self, record: Illustrated, side: Encoded) -> Encoded:
        """The ids with the processor's BOS before them, unless the record was already in the model's format."""
        opening = self._images.opening(side.ids[:1].tolist())
        if not opening or not isinstance(self._read(record.record)[0], Conversation):
            return side
        turns = side.turns and [(start + 1, stop + 1) for start, stop in side.turns]
        return side._replace(ids=np.concatenate([opening, side.ids]), turns=turns)

    def _ids_of(self, picture: Picture) -> list[int]:
        try:
            return self._images.ids_of(read_image(picture, self._own.max_image_pixels))
        except Unreadable as fault:
            raise UnusableConversation(Dropped(*fault.args)) from fault
        except ValueError as error:
            raise UnusableConversation(Dropped("image refused by the processor", one_line(error, 200))) from error


def model_inputs(record: Mapping[str, NDArray[Any]], images: Images, max_pixels: int) -> dict[str, Tensor]:
    """What the model takes beside the ids of one example. Nothing if it has no image."""
    sizes = record["picture_sizes"].tolist()
    if not sizes:
        return {}
    stored = [record["pictures"][a:b].tobytes() for a, b in pairwise(accumulate(map(abs, sizes), initial=0))]
    pictures: list[Picture] = [
        os.fsdecode(data) if size < 0 else data for data, size in zip(stored, sizes, strict=True)
    ]
    try:
        decoded = [read_image(picture, max_pixels) for picture in pictures]
    except Unreadable as fault:
        raise UserError(f"An image has changed since the run began ({': '.join(fault.args)}). Put it back.") from fault
    return images.inputs(decoded, torch.from_numpy(record["input_ids"].astype(np.int64))[None])


def _with_marks(dialogue: Dialogue, count: int) -> Dialogue:
    """Images that no message places open the first question."""
    if not isinstance(dialogue, Conversation) or any(IMAGE in message["content"] for message in dialogue.messages):
        return dialogue
    messages = list(dialogue.messages)
    for number in [number for number, message in enumerate(messages) if message["role"] == "user"][:1]:
        messages[number] = messages[number] | {"content": IMAGE * count + messages[number]["content"]}
    return dialogue._replace(messages=messages)


def _require_count(marks: int, record: Illustrated) -> None:
    if marks != len(record.pictures):
        detail = f"the conversation has {marks} {IMAGE}, and the record {len(record.pictures)} image(s)"
        cause = f". There is no {record.absent_tags}" if record.absent_tags else ""
        raise malformed("wrong number of images", detail + cause)


def _spliced(
    whole: Any, places: list[Span], expansions: Sequence[Any], turns: list[Span] | None
) -> tuple[list[Any], list[Span] | None]:
    """The pieces of a text or of ids with each place expanded, and where the turns then lie."""
    pieces, done, growth = [], 0, []
    for (start, stop), expansion in zip(places, expansions, strict=True):
        pieces += [whole[done:start], expansion]
        growth.append((start, len(expansion) - (stop - start)))
        done = stop

    def moved(edge: int) -> int:
        return edge + sum(more for start, more in growth if start < edge)

    return [*pieces, whole[done:]], turns and [(moved(start), moved(stop)) for start, stop in turns]
