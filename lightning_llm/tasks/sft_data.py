"""Data for supervised fine-tuning."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin

from lightning_llm.core.datamodule.chat import ChatDataModule, pack_marked
from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.files import LocalFile
from lightning_llm.data.sources.listing import Listed
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError, require_positive
from lightning_llm.images.conversations import ImageEncoder, ImageOptions, model_inputs
from lightning_llm.images.processing import Images, load_processor
from lightning_llm.images.reading import MAX_PIXELS
from lightning_llm.text.chat.examples import ConversationEncoder
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


class SFTDataModule(ChatDataModule):
    """Conversations in any common shape, with the loss on the assistant's turns and their end tokens.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        mask_prompt: Train only on the assistant's turns. Off, train on every token.
        last_turn_only: Train only on the last of the assistant's turns.
        processor: For images: a Hub name, a folder, or the content of a `processor_config.json` as a dict.
            Default: that of a model which cannot load without its vision tower.
        image_processor_kwargs: Settings of its image processor to change, such as `do_image_splitting`.
        tokens_per_image: Each `<image>` becomes this many image tokens. Default: whatever the processor makes of it.
        image_tags: A CSV file beside each data file, such as `{stem}.csv`, whose row i names the image of record i.
        image_path: The path of an image, from the data file's folder, with `{tag}` for what a record or a row says.
        max_image_pixels: A record with a larger image is left out, before the image is decoded.
    """

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        mask_prompt: bool = True,
        last_turn_only: bool = False,
        processor: dict[str, Any] | str | Path | ProcessorMixin | None = None,
        image_processor_kwargs: dict[str, Any] | None = None,
        tokens_per_image: int | None = None,
        image_tags: str | None = None,
        image_path: str = "{tag}",
        max_image_pixels: int = MAX_PIXELS,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        if last_turn_only and not mask_prompt:
            raise UserError("last_turn_only is on, but mask_prompt is off, which trains on everything. Change one.")
        require_positive(tokens_per_image=tokens_per_image, max_image_pixels=max_image_pixels)
        if "{tag}" not in image_path:
            raise UserError(f'image_path is "{image_path}", but it needs a {{tag}}, as in images/{{tag}}.jpg.')
        self.mask_prompt = mask_prompt
        self.last_turn_only = last_turn_only
        self._processor: Any = processor
        self._processor_settings = image_processor_kwargs or {}
        self._image_options = ImageOptions(tokens_per_image, image_tags, image_path, max_image_pixels)

    @cached_property
    def _images(self) -> Images | None:
        self._meet_current()
        if self._processor is None:
            if self._processor_settings or self._image_options[:2] != (None, None):
                raise UserError("An option for images is set, but there is no processor. Set processor too.")
            return None
        processor = copy.copy(self._loaded_processor)
        processor.tokenizer = self.tokenizer
        return Images(processor, self._image_options.tokens_per_image)

    @cached_property
    def _loaded_processor(self) -> Any:
        is_described = isinstance(self._processor, Mapping)
        tokenizer = load_tokenizer(self._tokenizer or "bytes") if is_described else None
        processor = load_processor(self._processor, tokenizer, self._processor_settings)
        if is_described or self._tokenizer is None:
            self._tokenizer = processor.tokenizer
        return processor

    def _meet(self, module: object) -> None:
        if self._processor is None and hasattr(module, "_own_processor"):
            self._processor = module._own_processor()
            if self._processor is not None:
                self._forget("_images")
        if self._processor is not None:
            _ = self._loaded_processor
        super()._meet(module)

    def _encoder(self) -> Encoder:
        settings = self._chat_options(), self.mask_prompt, self.last_turn_only
        if self._images is None:
            return ConversationEncoder(self.tokenizer, *settings)
        return ImageEncoder(self._images, self._image_options, *settings)

    def _corpus(self, split: str, listing: Sequence[Listed]) -> Corpus:
        if self._image_options.image_tags is not None and isinstance(encoder := self._shared_encoder, ImageEncoder):
            listing = [_without_tags(entry, encoder) for entry in listing]
        return super()._corpus(split, listing)

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        batch = pack_marked([(record["input_ids"], record["trained"]) for (record,) in units])
        if self._images is None:
            return batch
        images = [model_inputs(record, self._images, self._image_options.max_image_pixels) for (record,) in units]
        return batch | {"images": images}

    def _task_settings(self) -> dict[str, Any]:
        if self._images is None:
            return super()._task_settings()
        processor = {"processor": f"the one of hash {digest(self._images.files)[:8]}"}
        options = {name: value for name, value in self._image_options._asdict().items() if name != "image_path"}
        return super()._task_settings() | processor | options


def _without_tags(entry: Listed, encoder: ImageEncoder) -> Listed:
    """A folder's listing holds the tags too."""
    paths = {file.name: Path(file.listed_at) for file in entry.files if isinstance(file, LocalFile)}
    tags = {os.path.normpath(own) for path in paths.values() if (own := encoder.tags_of(path)) and own != path}
    data = [file for file in entry.files if file.name not in paths or os.path.normpath(paths[file.name]) not in tags]
    return entry._replace(files=data)
