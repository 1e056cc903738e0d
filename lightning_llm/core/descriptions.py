"""All that a module and its DataModule learn of each other. Either may be a plain Lightning class of the user's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_llm.images.processing import Images


class ModelInfo(NamedTuple):
    """What a DataModule's `meet` is told of the module."""

    tokenizer: Callable[[], PreTrainedTokenizerBase | None]
    """Loads the model's own, which data that has another never needs."""
    settings: Mapping[str, Any]
    """The module's `settings_for_data`."""
    max_tokens: int | None = None

    @classmethod
    def of(cls, module: Any) -> "ModelInfo":
        settings = dict(module.settings_for_data()) if hasattr(module, "settings_for_data") else {}
        # The manual lets a speech module of the user's say this with an attribute.
        settings["ctc_subsampling"] = getattr(module, "ctc_subsampling", None)
        return cls(lambda: _tokenizer_of(module), settings, getattr(module, "max_tokens", None))


class DataInfo(NamedTuple):
    """What a module is told of the DataModule: its attributes of these names, where it has them."""

    name: str = ""
    tokenizer: PreTrainedTokenizerBase | None = None
    batch_kind: str | None = None
    max_length: int = 0
    template_variables: dict[str, Any] | None = None
    """None if the data holds no conversations."""
    images: Images | None = None
    head: dict[str, Any] | None = None
    """The `labels` and the `problem_type` of a model that classifies this data."""

    @classmethod
    def of(cls, data: object) -> "DataInfo":
        given: dict[str, Any] = {name: getattr(data, name, default) for name, default in cls._field_defaults.items()}
        images = given["images"] if isinstance(given["images"], Images) else None
        return cls(**given)._replace(name=type(data).__name__, tokenizer=_tokenizer_of(data), images=images)


def _tokenizer_of(owner: object) -> PreTrainedTokenizerBase | None:
    tokenizer = getattr(owner, "tokenizer", None)
    return tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None
