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

from lightning_llm.engine.atomic import remove
from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.adapter_base import add_base
from lightning_llm.modeling.exports import add_notes, exporting, notes_of
from lightning_llm.modeling.folders import pack_folder, unpacked
from lightning_llm.modeling.lora import base_of, has_adapter, merged
from lightning_llm.modeling.origin import Origin
from lightning_llm.modeling.state import overridden, quiet
from lightning_llm.text.tokenizer import load_tokenizer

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
    if adapter:
        _require_adapter(model, folder)
    with exporting(folder) as partial, quiet(), _without_unwrapping():
        if adapter:
            _save_adapter(model, partial)
        else:
            merged(model).save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        with unpacked(extras.files) as others:
            for path in others.glob("*.json"):
                shutil.copyfile(path, partial / path.name)
        add_notes(partial, chat=extras.chat, chat_template_kwargs=extras.chat_template_kwargs)


def is_chat_model(folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
    """A tokenizer may have a template that the model never saw, so an export of ours says how it was trained."""
    return bool(notes_of(folder).get("chat", tokenizer.chat_template))


def template_options_of(folder: Path) -> dict[str, Any]:
    """The `chat_template_kwargs` that an export was trained with."""
    return dict(notes_of(folder).get("chat_template_kwargs", {}))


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


def _require_adapter(model: Any, folder: Path) -> None:
    if not has_adapter(model):
        raise UserError("There is no adapter to export, because the model was trained without lora.")
    if not model.name_or_path:
        raise UserError("An adapter needs a saved base model, and this one began from a config. Export it merged.")
    if Path(model.name_or_path).resolve() == folder.resolve():
        raise UserError(f"{folder} is the adapter's base model, which it needs. Export to another folder.")


def _save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)
    # peft's is a blank form. Without it, a README in an export is the user's, and is never replaced.
    remove(folder / "README.md")
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    add_base(model, folder)


def _without_unwrapping() -> AbstractContextManager[None]:
    """The model is in no wrapper. To find that out, transformers would have accelerate import DeepSpeed."""
    return overridden([(modeling_utils, "unwrap_model", lambda model, *_, **__: model)])
