"""Writing a model or its adapter, with the tokenizer, as a folder that transformers loads."""

import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from lightning_llm.compat.transformers import saving_as_is
from lightning_llm.data.atomic import published_name, remove
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.blueprint import unpacked
from lightning_llm.modeling.loading.card import Facts
from lightning_llm.modeling.loading.exports import NOTES, add_notes, exporting, write_card
from lightning_llm.modeling.loading.heads import head_of, saved_head
from lightning_llm.modeling.loading.lora import base_of, has_adapter, trained_rows
from lightning_llm.modeling.loading.merging import INDEX, save_base, save_merged, shard_name
from lightning_llm.modeling.loading.quantization import quantization_of
from lightning_llm.modeling.state import quiet
from lightning_llm.text.chat.preamble import as_trained
from lightning_llm.text.tokenization.tokenizer import load_tokenizer, save_tokenizer

# transformers reads a model's files in the order of their names, and the last copy of a tensor wins.
_CHANGED = "with-new-tokens.safetensors"


class Extras(NamedTuple):
    """What an export holds beside the model and its tokenizer. A checkpoint keeps each under the same name."""

    chat: bool
    """Whether the model was trained to answer, rather than to continue a text."""
    chat_template_kwargs: dict[str, Any]
    files: Mapping[str, str]
    """Any other files that belong to the model, as `pack_files` gives them."""
    has_adapted: bool
    """Whether training may have written as text what the template cannot express."""

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Extras":
        """The extras in a module's checkpoint state. Older checkpoints may have only `chat`."""
        variables, files = state.get("chat_template_kwargs", {}), state.get("files", {})
        return cls(state["chat"], variables, files, state.get("has_adapted", True))


def save_model(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    extras: Extras,
    facts: Facts,
    *,
    adapter: bool,
    earlier: Path | None = None,
) -> None:
    """A folder that transformers' `from_pretrained` loads: whole weights, or with `adapter` only the adapter's.

    `earlier` is an export of the adapter, to merge in its place.
    """
    if adapter:
        _require_adapter(model, folder)
    with exporting(folder) as partial, quiet(), saving_as_is():
        if adapter:
            _save_adapter(model, partial)
        else:
            save_merged(model, partial, earlier)
        _save_tokenizer(model, tokenizer, partial, extras)
        with unpacked(extras.files) as others:
            for path in others.glob("*.json"):
                shutil.copyfile(path, partial / path.name)
        add_notes(partial, chat=extras.chat, chat_template_kwargs=extras.chat_template_kwargs)
        if (head := head_of(model)) is not None:
            add_notes(partial, head=head)
        if adapter:
            _add_base(model, partial)
        kind = {"library": "peft" if adapter else "transformers", "pipeline": _pipeline_of(model, extras)}
        write_card(partial, facts | kind | {"is_adapter": adapter})
        if adapter and (quantize := quantization_of(model)):
            add_notes(partial, quantize=quantize)


def _pipeline_of(model: Any, extras: Extras) -> str | None:
    if base_of(model).main_input_name in ("input_values", "input_features"):
        return "automatic-speech-recognition"
    if model.can_generate():
        return "image-text-to-text" if extras.files else "text-generation"
    if head_of(model) is not None:
        return "text-classification"
    return "fill-mask" if type(base_of(model)).__name__.endswith("MaskedLM") else None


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
    # peft's is a blank form.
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
    if (
        head_of(model)
        and tokenizer.pad_token is None
        and (pad := model.config.get_text_config().pad_token_id) is not None
    ):
        exported = copy.deepcopy(tokenizer)
        exported.pad_token = exported.convert_ids_to_tokens(pad)
    exported.chat_template = template
    save_tokenizer(exported, folder, model.config.model_type)


def _add_base(model: Any, folder: Path) -> None:
    """Add `base/`, if it is needed, to the unpublished `folder` that holds `model`'s adapter and tokenizer.

    transformers takes the config, the stop tokens and, in a pipeline, the tokenizer from an adapter's base model alone.
    So an adapter that brings new tokens, stop tokens, labels or another template names a base of its own: links to the
    true one's weights, the tables that changed, and the rest anew.
    """
    base, settings = base_of(model), json.loads((path := folder / "adapter_config.json").read_bytes())
    source = _folder_of(str(base.name_or_path), settings.get("revision"))
    if source is not None and not trained_rows(model) and not head_of(model) and _serves(source, base, folder):
        return
    shutil.copytree(folder, own := folder / "base", ignore=shutil.ignore_patterns("adapter_*", "base", NOTES))
    if source is not None and not _has_other_head(source, base) and (files := _weight_files(source)):
        base.config.save_pretrained(own)
        _link_weights(files, own, base, _vocabulary(source))
    else:
        save_base(model, own)
    add_notes(folder, base=settings["base_model_name_or_path"])
    settings["base_model_name_or_path"] = str(published_name(folder) / own.name)
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _serves(source: Path, base: PreTrainedModel, adapter: Path) -> bool:
    """Whether the true base's files are all that the adapter needs."""
    stops = _as_set(base.generation_config.eos_token_id) if base.can_generate() else set()
    if _vocabulary(source) != _rows(base) or not stops <= _saved_stops(source):
        return False
    try:
        theirs, ours = load_tokenizer(source), load_tokenizer(adapter)
    except UserError:
        return False
    is_same = tokenizer_digest(theirs) == tokenizer_digest(ours) and theirs.chat_template == ours.chat_template
    return is_same and not any(adapter.glob("*processor_config.json"))


def _has_other_head(source: Path, base: PreTrainedModel) -> bool:
    """Whether the true base's files hold a head of another size, which transformers would refuse to load."""
    theirs, ours = saved_head(str(source), {}), head_of(base)
    return bool(theirs and ours and len(theirs["labels"]) != len(ours["labels"]))


def _link_weights(files: list[Path], folder: Path, base: PreTrainedModel, before: int) -> None:
    """Link the base's files, and add the changed tables. Those are found by their first row, as names may differ."""
    tables = _changed_tables(base, before)
    places, changed = {}, {}
    for number, path in enumerate(files, 1):
        (link := folder / shard_name(number, len(files))).symlink_to(path.resolve())
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                places[name] = link.name
                if tables and file.get_slice(name).get_shape()[:1] == [before]:
                    saved = file.get_tensor(name)
                    for frozen in (frozen for frozen in tables if frozen[0].cpu().equal(saved[0].to(frozen.dtype))):
                        changed[name] = tables[frozen].detach().to(saved, copy=True)
    if changed:
        save_file(changed, folder / _CHANGED, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places | dict.fromkeys(changed, _CHANGED)}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _changed_tables(base: PreTrainedModel, before: int) -> dict[Tensor, Tensor]:
    """Maps each frozen table that has grown, or has trained rows, to what it has become.

    The adapter holds those rows too, but transformers 5.17 does not read them from there.
    """
    frozen = (weight for weight in base.parameters() if not weight.requires_grad)
    grown: dict[Tensor, Tensor] = {w: w for w in frozen if w.shape[:1] == (_rows(base),) != (before,)}
    parts: list[Any] = [part for part in base.modules() if hasattr(part, "token_adapter")]
    return grown | {part.original_module.weight: part.weight for part in parts}


def _folder_of(name: str, revision: str | None) -> Path | None:
    try:
        return Path(str(cached_file(name, "config.json", revision=revision, local_files_only=True))).parent
    except OSError:
        return None


def _weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values() if (folder / INDEX).is_file() else ()
    return [folder / name for name in sorted(set(names))]


def _rows(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)


def _vocabulary(folder: Path) -> int:
    return int(_saved_settings(folder, "config.json").get("vocab_size", 0))


def _saved_stops(folder: Path) -> set[int]:
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    return _as_set(_saved_settings(folder, name).get("eos_token_id"))


def _saved_settings(folder: Path, name: str) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads((folder / name).read_bytes())
    return settings | (settings.get("text_config") or {})


def _as_set(tokens: Any) -> set[int]:
    return set(tokens if isinstance(tokens, list) else [tokens]) - {None}
