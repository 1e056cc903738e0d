"""All of a model but its weights, as plain values, so that a checkpoint alone is enough to rebuild it."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, modeling_utils

from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.folders import pack_folder, unpacked
from lightning_llm.modeling.lora import base_of, has_adapter, merged
from lightning_llm.modeling.origin import Origin
from lightning_llm.modeling.state import overridden, quiet
from lightning_llm.text.tokenizer import load_tokenizer

_NOTES = "lightning_llm.json"
_WEIGHT_OPTIONS = {"dtype", "torch_dtype", "revision", "subfolder", "cache_dir"}


class Extras(NamedTuple):
    """What an export holds beside the model and its tokenizer. A checkpoint keeps each under the same name."""

    chat: bool
    """Whether the model was trained to answer, rather than to continue a text."""
    chat_template_kwargs: dict[str, Any]
    files: Mapping[str, str]
    """Any others that belong to the model, as `pack_folder` gives them."""

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Extras":
        return cls(section["chat"], section.get("chat_template_kwargs", {}), section.get("files", {}))


def save_model(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, extras: Extras, *, adapter: bool) -> None:
    """A folder that transformers' `from_pretrained` loads: whole weights, or with `adapter` only the adapter's."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, but a model is exported to a folder.")
    if adapter and not has_adapter(model):
        raise UserError("There is no adapter to export, because the model was trained without lora.")
    if adapter and not model.name_or_path:
        raise UserError("An adapter needs a saved base model, and this one began from a config. Export it merged.")
    # transformers would load a mixture of the two.
    if (other := folder / ("config.json" if adapter else "adapter_config.json")).exists():
        raise UserError(f"{other} belongs to another kind of export. Choose another folder.")
    with quiet(), _without_unwrapping():
        if adapter:
            model.save_pretrained(str(folder), save_embedding_layers=False)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
        else:
            merged(model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    with unpacked(extras.files) as others:
        for path in others.glob("*.json"):
            shutil.copyfile(path, folder / path.name)
    notes = {"chat": extras.chat, "chat_template_kwargs": extras.chat_template_kwargs}
    (folder / _NOTES).write_text(json.dumps(notes) + "\n", encoding="utf-8")


def is_chat_model(folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
    """A tokenizer may have a template that the model never saw, so an export of ours says how it was trained."""
    return bool(_notes(folder).get("chat", tokenizer.chat_template))


def template_options_of(folder: Path) -> dict[str, Any]:
    """The `chat_template_kwargs` that an export was trained with."""
    return dict(_notes(folder).get("chat_template_kwargs", {}))


def describe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, auto_class: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, quiet():
        tokenizer.save_pretrained(name)
        model.config.save_pretrained(name)
        files = pack_folder(Path(name))
    generation = getattr(model, "generation_config", None)
    return {
        "auto_class": auto_class.__name__,
        "files": files,
        "generation_config": generation and json.loads(generation.to_json_string()),
    }


def rebuild(
    blueprint: dict[str, Any], trust_remote_code: bool, origin: Origin | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and its tokenizer. The weights are those that `origin` gives, and without one they are random."""
    auto_class = getattr(transformers, blueprint["auto_class"])
    with unpacked(blueprint["files"]) as folder, quiet():
        tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        if origin is None:
            model = _from_files(auto_class, folder, trust_remote_code)
        else:
            # Only the caller can allow code to run, never the checkpoint.
            options = {key: origin.model_kwargs[key] for key in origin.model_kwargs.keys() & _WEIGHT_OPTIONS}
            trusted = replace(origin, model_kwargs=options | {"trust_remote_code": trust_remote_code})
            model = trusted.build(auto_class, tokenizer)
    if blueprint["generation_config"]:
        base_of(model).generation_config = GenerationConfig.from_dict(blueprint["generation_config"])
    return model, tokenizer


def _from_files(auto_class: Any, folder: Path, trust_remote_code: bool) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise UserError(f"The model of this checkpoint cannot be built: {one_line(error)}") from error
    # transformers never saves this setting, and would download and import a kernel that it names.
    config._attn_implementation = None
    model: PreTrainedModel = auto_class.from_config(config, trust_remote_code=trust_remote_code)
    return model


def _notes(folder: Path) -> dict[str, Any]:
    path = folder / _NOTES
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Export the model again.") from error


def _without_unwrapping() -> AbstractContextManager[None]:
    """The model is in no wrapper. To find that out, transformers would have accelerate import DeepSpeed."""
    return overridden([(modeling_utils, "unwrap_model", lambda model, *_, **__: model)])
