"""Writing a model or its adapter, with the tokenizer, as a folder that transformers loads."""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerBase

from lightning_llm.compat.transformers import saving_as_is
from lightning_llm.data.atomic import remove
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.adapter_base import add_base
from lightning_llm.modeling.loading.exports import add_notes, exporting
from lightning_llm.modeling.loading.folders import unpacked
from lightning_llm.modeling.loading.lora import has_adapter, merged
from lightning_llm.modeling.state import quiet
from lightning_llm.text.chat.preamble import as_trained
from lightning_llm.text.tokenization.tokenizer import save_tokenizer


class Extras(NamedTuple):
    """What an export holds beside the model and its tokenizer. A checkpoint keeps each under the same name."""

    chat: bool
    """Whether the model was trained to answer, rather than to continue a text."""
    chat_template_kwargs: dict[str, Any]
    files: Mapping[str, str]
    """Any other files that belong to the model, as `pack_folder` gives them."""
    has_adapted: bool
    """Whether training may have written as text what the template cannot express."""

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Extras":
        """The extras in a module's checkpoint state. Older checkpoints may have only `chat`."""
        variables, files = state.get("chat_template_kwargs", {}), state.get("files", {})
        return cls(state["chat"], variables, files, state.get("has_adapted", True))


def save_model(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, extras: Extras, *, adapter: bool) -> None:
    """A folder that transformers' `from_pretrained` loads: whole weights, or with `adapter` only the adapter's."""
    if adapter:
        _require_adapter(model, folder)
    with exporting(folder) as partial, quiet(), saving_as_is():
        if adapter:
            _save_adapter(model, partial)
        else:
            merged(model).save_pretrained(partial)
        _save_tokenizer(model, tokenizer, partial, extras)
        with unpacked(extras.files) as others:
            for path in others.glob("*.json"):
                shutil.copyfile(path, partial / path.name)
        add_notes(partial, chat=extras.chat, chat_template_kwargs=extras.chat_template_kwargs)
        if adapter:
            add_base(model, partial)


def _require_adapter(model: Any, folder: Path) -> None:
    if not has_adapter(model):
        raise UserError("There is no adapter to export, because the model was trained without lora.")
    if not model.name_or_path:
        raise UserError("An adapter needs a saved base model, and this one began from a config. Export it merged.")
    if Path(model.name_or_path).resolve() == folder.resolve():
        raise UserError(f"{folder} is the adapter's base model, which it needs. Export to another folder.")


def _save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)
    if getattr(model.active_peft_config, "use_dora", False):
        # peft reads a magnitude with or without this ending, but transformers passes over one that lacks it.
        weights = load_file(path := folder / "adapter_model.safetensors").items()
        save_file(
            {name + ".weight" * name.endswith("_vector"): w.clone() for name, w in weights}, path, {"format": "pt"}
        )
    # peft's is a blank form. Without it, a README in an export is the user's, and is never replaced.
    remove(folder / "README.md")
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _save_tokenizer(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, extras: Extras) -> None:
    template = tokenizer.chat_template
    if extras.chat and template:
        image_id = getattr(model.config, "image_token_id", None) if extras.files else None
        image_token = None if image_id is None else str(tokenizer.convert_ids_to_tokens(image_id))
        template = as_trained(tokenizer, extras.chat_template_kwargs, extras.has_adapted, image_token)
    # A copy, since another thread may be preparing data with the tokenizer.
    exported = copy.copy(tokenizer)
    exported.chat_template = template
    save_tokenizer(exported, folder, model.config.model_type)
