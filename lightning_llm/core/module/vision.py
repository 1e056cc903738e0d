"""What a task that sees images needs to know of its model before that is built, and checks once it is."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel

from lightning_llm.errors import UserError
from lightning_llm.images.processing import Images, SavedProcessor
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.packed.image_text import is_image_text, needs_images, processor_source


class Vision:
    """Of the model that `source` names, or of `model` if there is one already."""

    def __init__(self, source: ModelSource, model: PreTrainedModel | None) -> None:
        self._name, self._options = source.model or (model and model.name_or_path), source.model_kwargs
        self._source = source if model is None else ModelSource(model_config={"model_type": model.config.model_type})

    @cached_property
    def is_required(self) -> bool:
        """Whether the model loads only with its vision tower."""
        return needs_images(self._source)

    def processor(self) -> SavedProcessor | None:
        """The model's own, for data that names none."""
        return processor_source(str(self._name), self._options) if self._name and self.is_required else None

    @cached_property
    def own_images(self) -> Images | None:
        """For text from a user's own loader. A model may come without a processor."""
        with suppress(UserError):
            return Images.of_model(saved) if (saved := self.processor()) else None
        return None


def config_for(source: ModelSource, images: Images | None) -> dict[str, Any]:
    """What a model that starts from a config must know of the data's processor."""
    is_pictured = is_image_text((source.model_config or {}).get("model_type"))
    return {"image_token_id": images.feature_id} if images and is_pictured else {}


def require_same_image_token(model: PreTrainedModel, images: Images) -> None:
    if (own := getattr(model.config, "image_token_id", None)) != images.feature_id:
        raise UserError(
            f"The processor writes an image as token {images.feature_id}, but the model's image_token_id is {own}. "
            "Give the data the model's own processor and tokenizer."
        )
