"""All of a model but its weights, as plain values, so that a checkpoint alone is enough to rebuild it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.modeling.state import quiet
from lightning_llm.text.tokenizer import load_tokenizer

# Maps every byte to one character and back, which makes any file a plain string.
_BYTES_AS_TEXT = "latin-1"


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """A folder that transformers' `from_pretrained` loads."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, but a model is exported to a folder.")
    with quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def describe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, auto_class: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, quiet():
        tokenizer.save_pretrained(name)
        model.config.save_pretrained(name)
        files = {
            path.relative_to(name).as_posix(): path.read_bytes().decode(_BYTES_AS_TEXT)
            for path in Path(name).rglob("*")
            if path.is_file()
        }
    generation = getattr(model, "generation_config", None)
    return {
        "auto_class": auto_class.__name__,
        "files": files,
        "generation_config": generation and json.loads(generation.to_json_string()),
    }


def rebuild(blueprint: dict[str, Any], trust_remote_code: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model, with random weights, and its tokenizer."""
    auto_class = getattr(transformers, blueprint["auto_class"])
    with tempfile.TemporaryDirectory() as name, quiet():
        folder = Path(name).resolve()
        for file, content in blueprint["files"].items():
            if not (path := (folder / file).resolve()).is_relative_to(folder):
                raise UserError(f"This checkpoint names a file outside its model's folder: {file}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode(_BYTES_AS_TEXT))
        tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise UserError(f"The model of this checkpoint cannot be built: {' '.join(str(error).split())}") from error
        model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
    if blueprint["generation_config"]:
        model.generation_config = GenerationConfig.from_dict(blueprint["generation_config"])
    return model, tokenizer
