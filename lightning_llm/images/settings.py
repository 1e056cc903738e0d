"""A DataModule's options for images, and the processor that they lead to."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_llm.data.hashing import digest
from lightning_llm.errors import UserError, require_positive
from lightning_llm.images.conversations import ImageOptions
from lightning_llm.images.processing import Images, load_processor
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


class ImageSettings:
    """Without a `processor`, here or from the model, the data is text alone."""

    def __init__(self, processor: Any, processor_kwargs: dict[str, Any], options: ImageOptions) -> None:
        require_positive(tokens_per_image=options.tokens_per_image, max_image_pixels=options.max_image_pixels)
        if "{tag}" not in options.image_path:
            raise UserError(f'image_path is "{options.image_path}", but it needs a {{tag}}, as in images/{{tag}}.jpg.')
        self.options = options
        self._choice, self._processor_kwargs = processor, processor_kwargs
        self._loaded: Any = None
        self._images: Images | None = None

    @property
    def has_processor(self) -> bool:
        return self._choice is not None

    def default_to(self, processor: Any) -> bool:
        """Take the model's processor unless there is one, and say whether that changed anything."""
        takes = self._choice is None and processor is not None
        self._choice = processor if takes else self._choice
        return takes

    def tokenizer(self, given: Any) -> Any:
        """The data's tokenizer, which is by default the processor's. A processor that is a dict is built on `given`."""
        if self._choice is None:
            return given
        is_described = isinstance(self._choice, Mapping)
        if self._loaded is None:
            tokenizer = load_tokenizer(given or "bytes") if is_described else None
            self._loaded = load_processor(self._choice, tokenizer, self._processor_kwargs)
        return self._loaded.tokenizer if is_described or given is None else given

    def images(self, tokenizer: PreTrainedTokenizerBase) -> Images | None:
        """The processor with the data's final `tokenizer`, which may have gained a template and tokens."""
        if self._choice is None:
            if self._processor_kwargs or self.options.tokens_per_image or self.options.image_tags:
                raise UserError("An option for images is set, but there is no processor. Set processor too.")
        elif self._images is None or self._images.processor.tokenizer is not tokenizer:
            processor = copy.copy(self._loaded)
            processor.tokenizer = tokenizer
            self._images = Images(processor, self.options.tokens_per_image)
        return self._images

    def resume_settings(self, images: Images | None) -> dict[str, Any]:
        """Images may move, so their path is none of them."""
        if images is None:
            return {}
        options = {name: value for name, value in self.options._asdict().items() if name != "image_path"}
        return {"processor": f"the one of hash {digest(images.files)[:8]}"} | options
