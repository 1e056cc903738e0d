"""A transformers processor, asked for two things: the tokens that stand for an image, and the model's inputs."""

import copy
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoProcessor, PreTrainedTokenizerBase

from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError, one_line, suggestion
from lightning_llm.images.reading import pillow

_CONFIG = "processor_config.json"
_NOTES = "lightning_llm_images.json"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class SavedProcessor(NamedTuple):
    """A Hub name, an `ms://` name or a folder."""

    name: str
    revision: str | None = None


def load_processor(given: Any, tokenizer: PreTrainedTokenizerBase | None, settings: Mapping[str, Any]) -> Any:
    """A processor from a name, a folder or an object, or from a `processor_config.json`'s content and a tokenizer."""
    pillow()
    if isinstance(given, Mapping):
        assert tokenizer is not None
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            Path(folder, _CONFIG).write_text(json.dumps(given))
            processor = _from_files(folder, "processor")
    elif isinstance(given, str | os.PathLike | SavedProcessor):
        name, revision = given if isinstance(given, SavedProcessor) else (os.fspath(given), None)
        source = model_folder(name, revision, weights=False) if name.startswith("ms://") else name
        processor = _from_files(expand_home(name) if name.startswith("~") else source, f'processor "{name}"', revision)
    else:
        processor = copy.deepcopy(given)
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise UserError(f"processor is a {type(processor).__name__}, which has no image processor or no image token.")
    saved = processor.image_processor.to_dict()
    known = {*saved, *processor.image_processor.valid_kwargs.__annotations__}
    for name in settings.keys() - known:
        raise UserError(f'image_processor_kwargs: there is no setting "{name}".{suggestion(name, known)}')
    if settings:
        processor.image_processor = type(processor.image_processor)(**saved | {**settings})
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


@asking_hub_once()
def _from_files(source: str | Path, place: str, revision: str | None = None) -> Any:
    try:
        return AutoProcessor.from_pretrained(source, revision=revision, trust_remote_code=False)
    except Exception as error:  # The Hub's client and each processor have their own types.
        raise UserError(f"{place} cannot be loaded: {one_line(error)}") from error


class Images:
    """Images as tokens and model inputs. An image is `tokens_per_image` tokens, or else what the processor says."""

    def __init__(self, processor: Any, tokens_per_image: int | None = None) -> None:
        self.processor, self._tokens_per_image = processor, tokens_per_image
        self.token = str(processor.image_token)
        if self.token not in processor.tokenizer.get_vocab():
            raise UserError(f"The tokenizer lacks the processor's image token, {self.token}. Leave tokenizer unset.")
        self.token_id: int = processor.tokenizer.convert_tokens_to_ids(self.token)
        self._by_size: dict[tuple[int, int], list[int]] = {}

    @classmethod
    def of_model(cls, saved: SavedProcessor) -> "Images":
        """How a saved model takes images. For an export of ours, that is as it was trained."""
        notes = expand_home(saved.name) / _NOTES
        try:
            count = json.loads(notes.read_bytes())["tokens_per_image"] if notes.is_file() else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{notes} is damaged. Export the model again.") from error
        return cls(load_processor(saved, None, {}), count)

    @cached_property
    def files(self) -> dict[str, str]:
        """What an export needs, beside the tokenizer, for `AutoProcessor` to load it."""
        with tempfile.TemporaryDirectory() as folder:
            self.processor.save_pretrained(folder)
            own = {path.name: path.read_text("latin-1") for path in Path(folder).glob("*processor_config.json")}
        return own | {_NOTES: json.dumps({"tokens_per_image": self._tokens_per_image}) + "\n"}

    @cached_property
    def feature_id(self) -> int:
        """The token in whose place the model puts a piece of an image. Gemma's image token only opens a run of it."""
        runs = [(len(list(run)), token == self.token_id, token) for token, run in groupby(self.ids_of(self._blank()))]
        return max(runs)[2]

    @cached_property
    def blank(self) -> dict[str, Tensor]:
        """All inputs for a sequence of one plain image."""
        single = Images(copy.copy(self.processor), self._tokens_per_image)
        # SmolVLM's processor would enlarge it to 17 views.
        if getattr(self.processor.image_processor, "do_image_splitting", False):
            single.processor.image_processor = copy.copy(self.processor.image_processor)
            single.processor.image_processor.do_image_splitting = False
        ids = torch.tensor([single.ids_of(self._blank())])
        return {"input_ids": ids} | single.inputs([self._blank()], ids)

    def opening(self, ids: Sequence[int]) -> list[int]:
        """The ids to put before a chat: a processor, unlike a tokenizer, adds a BOS that the template omits."""
        return self._bos if list(ids[:1]) != self._bos else []

    @cached_property
    def _bos(self) -> list[int]:
        tokenizer = self.processor.tokenizer
        return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]

    def ids_of(self, image: Any) -> list[int]:
        """The ids that replace the image token. They depend only on the image's size."""
        if self._tokens_per_image is not None:
            return [self.token_id] * self._tokens_per_image
        if image.size not in self._by_size:
            self._by_size[image.size] = self._process([image])["input_ids"][0].tolist()
        return self._by_size[image.size]

    def expanded(self, ids: Sequence[int], images: Sequence[Any]) -> list[int]:
        if (marks := ids.count(self.token_id)) != len(images):
            raise UserError(f"The prompt has {marks} <image>, and there are {len(images)} image(s).")
        expansions = map(self.ids_of, images)
        return [token for old in ids for token in (next(expansions) if old == self.token_id else [old])]

    def inputs(self, images: Sequence[Any], ids: Tensor) -> dict[str, Tensor]:
        """What the model takes beside `ids` [1, T], the one sequence that shows these images."""
        if self._tokens_per_image is not None:
            return dict(self.processor.image_processor(list(images), return_tensors="pt"))
        made = self._process(images)
        types = {name: (ids == self.feature_id).long() for name in _TOKEN_TYPES if name in made}
        return {name: value for name, value in made.items() if name not in ("input_ids", "attention_mask")} | types

    def _process(self, images: Sequence[Any]) -> Any:
        text = [self.token * len(images)]
        return self.processor(text=text, images=[list(images)], add_special_tokens=False, return_tensors="pt")

    def _blank(self) -> Any:
        # White, since some models take mid-grey for padding once it is normalised to zero.
        return pillow().Image.new("RGB", (64, 64), "white")
