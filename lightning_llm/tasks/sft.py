"""Supervised fine-tuning."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedModel

from lightning_llm.core.module.causal import default_rate
from lightning_llm.core.module.next_token import NextTokenModule
from lightning_llm.errors import UserError
from lightning_llm.images.processing import Images, SavedProcessor
from lightning_llm.modeling.generation.replies import reply
from lightning_llm.modeling.loading.lora import base_of, lora_settings
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.packed.image_text import (
    ImageTextLM,
    Shown,
    freeze,
    is_image_text,
    needs_images,
    processor_source,
)
from lightning_llm.runtime.checkpoint_state import STATE_KEY, module_state, require_same_settings

_IN_VISION_TOWER = r"(.*\.)?(vision_tower|vision_model|visual)\..*"


class SFTModule(NextTokenModule):
    """Next-token prediction on the labelled tokens of conversations. Logs `loss` and `mean_token_accuracy`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter, or see images.
        learning_rate: The peak rate. Default with the default optimiser: 2e-5, or 2e-4 with `lora`.
        freeze_language_model: Of an image-text model: leave the language model and its head as they are.
        freeze_vision_tower: Of an image-text model: leave the image encoder as it is. The projector always trains.
    """

    _chats = True
    _path_class = ImageTextLM

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        learning_rate: float | None = None,
        freeze_language_model: bool = False,
        freeze_vision_tower: bool = False,
        **kwargs: Any,
    ) -> None:
        learning_rate = default_rate(learning_rate, kwargs, full=2e-5, lora=2e-4)
        if (lora := lora_settings(kwargs.get("lora"))) is not None:
            if freeze_language_model:
                raise UserError("Both lora and freeze_language_model are set. Choose the layers in lora instead.")
            kwargs["lora"] = ({"exclude_modules": _IN_VISION_TOWER} if freeze_vision_tower else {}) | lora
        super().__init__(model, learning_rate=learning_rate, **kwargs)
        self._freezing = {"freeze_language_model": freeze_language_model, "freeze_vision_tower": freeze_vision_tower}

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        if isinstance(batch, Mapping) and "pixel_values" in batch:
            raise UserError("Images need the batches of SFTDataModule, which say which sequence shows each.")
        # On several ranks even text alone must use the vision tower.
        images = self._images() or (self._own_images if self._trainer and self.trainer.world_size > 1 else None)
        if images is None:
            return self._next_token_sums(batch, accuracy=True)
        path = self._fast_path()
        assert isinstance(path, ImageTextLM)
        with path.seeing(Shown(batch["images"] if self._images() else None, images.blank)):
            return self._next_token_sums(batch, accuracy=True)

    def configure_model(self) -> None:
        if (images := self._images()) is not None:
            if self._needs_reference:
                raise UserError("A teacher cannot be shown images. Set teacher to null.")
            self._files = images.files
            if (config := self._origin.model_config) is not None and is_image_text(config.get("model_type")):
                self._origin = replace(self._origin, model_config={"image_token_id": images.feature_id} | config)
        super().configure_model()
        if images is None and self._own_images is not None:
            self._files = self._own_images.files
        if images is not None and (own := getattr(self.model.config, "image_token_id", None)) != images.feature_id:
            raise UserError(
                f"The processor writes an image as token {images.feature_id}, but the model's image_token_id is {own}. "
                "Give the data the model's own processor and tokenizer."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[STATE_KEY] |= self._freezing

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            require_same_settings(module_state(checkpoint), self._freezing)
        super().on_load_checkpoint(checkpoint)

    def _sample(self, prompt: str) -> str:
        if (images := self._images()) is None or not self.tokenizer.chat_template:
            return super()._sample(prompt)
        options = self._template_options()
        return reply(base_of(self.model), self.tokenizer, prompt, None, options, (images, []), **self._sampling)

    @cached_property
    def _own_images(self) -> Images | None:
        """For text from another loader. A model may come without a processor."""
        with suppress(UserError):
            return Images.of_model(saved) if (saved := self._own_processor()) else None
        return None

    def _images(self) -> Images | None:
        images: Images | None = self._of_data("_images")
        return images

    @cached_property
    def _needs_images(self) -> bool:
        given = self.model.config.model_type if self._is_built() else None
        return needs_images(ModelSource(model_config={"model_type": given}) if given else self._origin)

    def _own_processor(self) -> SavedProcessor | None:
        """For data that names none."""
        name = self._origin.model or (self._is_built() and self.model.name_or_path)
        return processor_source(str(name), self._origin.model_kwargs) if name and self._needs_images else None

    def _build(self, seed: int | None = None) -> None:
        if self._needs_images or self._images() is not None:
            self.auto_class = AutoModelForImageTextToText
        elif any(self._freezing.values()):
            raise UserError("Only an image-text model has parts to freeze. Turn freezing off, or set a processor.")
        super()._build(seed)

    def _on_built(self) -> None:
        if self._origin.lora is None:
            freeze(base_of(self.model), **self._freezing)
        super()._on_built()
