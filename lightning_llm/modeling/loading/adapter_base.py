"""The `base/` of an exported adapter that brings new tokens, stop tokens or another template.

transformers takes the config, the stop tokens and, in a pipeline, the tokenizer from an adapter's base model alone. So
such an adapter names a base of its own: links to the true one's weights, the tables that changed, and the rest anew.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from lightning_llm.data.atomic import published_name
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import NOTES, add_notes
from lightning_llm.modeling.loading.lora import base_of, snapshot, trained_rows
from lightning_llm.text.tokenization.tokenizer import load_tokenizer, tokenizer_digest

_INDEX = "model.safetensors.index.json"
# transformers reads a model's files in the order of their names, and the last copy of a tensor wins.
_CHANGED = "with-new-tokens.safetensors"


def add_base(model: Any, folder: Path) -> None:
    """Add `base/`, if it is needed, to the unpublished `folder` that holds `model`'s adapter and tokenizer."""
    base, settings = base_of(model), json.loads((path := folder / "adapter_config.json").read_bytes())
    source = _folder_of(str(base.name_or_path), settings.get("revision"))
    if source is not None and not trained_rows(model) and _serves(source, base, folder):
        return
    shutil.copytree(folder, own := folder / "base", ignore=shutil.ignore_patterns("adapter_*", "base", NOTES))
    if source is not None and (files := _weight_files(source)):
        base.config.save_pretrained(own)
        _link_weights(files, own, base, _vocabulary(source))
    else:
        snapshot(model).unload().save_pretrained(own)  # type: ignore[operator]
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


def _link_weights(files: list[Path], folder: Path, base: PreTrainedModel, before: int) -> None:
    """Link the base's files, and add the changed tables. Those are found by their first row, as names may differ."""
    tables = _changed_tables(base, before)
    places, changed = {}, {}
    for number, path in enumerate(files, 1):
        (link := folder / f"model-{number:05}-of-{len(files):05}.safetensors").symlink_to(path.resolve())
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
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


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
    names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values() if (folder / _INDEX).is_file() else ()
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
