"""All of a model but its weights, as plain values, so that a checkpoint alone is enough to rebuild it."""

import inspect
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, BitsAndBytesConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.quantization import saved_quantization
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.state import quiet
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

_WEIGHT_OPTIONS = {"dtype", "torch_dtype", "revision", "subfolder", "cache_dir"}
# Maps every byte to one character and back, which makes any file a plain string.
_BYTES_AS_TEXT = "latin-1"


def describe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, auto_class: Any) -> dict[str, Any]:
    with quiet():
        files = pack_files(tokenizer.save_pretrained, model.config.save_pretrained)
    generation = getattr(model, "generation_config", None)
    return {
        "auto_class": auto_class.__name__,
        "files": files,
        "generation_config": generation and json.loads(generation.to_json_string()),
    }


def rebuild(
    blueprint: dict[str, Any], trust_remote_code: bool, source: ModelSource | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and its tokenizer. The weights are those that `source` gives, and without one they are random."""
    auto_class = getattr(transformers, blueprint["auto_class"])
    with unpacked(blueprint["files"]) as folder, quiet():
        # Given the model's config, transformers may choose another class than the tokenizer was saved with.
        tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code, config=transformers.PreTrainedConfig())
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise UserError(f"The model of this checkpoint cannot be built: {one_line(error)}") from error
        if source is None:
            # transformers never saves these settings, and would download and import a kernel that one names.
            defaults = {"attn_implementation": None, "experts_implementation": None}
            model = auto_class.from_config(config, trust_remote_code=trust_remote_code, **defaults)
        else:
            # Only the caller can allow code to run, never the checkpoint.
            settings = {name for name in inspect.signature(type(config)).parameters if "implementation" not in name}
            harmless = _WEIGHT_OPTIONS | settings | {"num_labels"}
            options = {key: value for key, value in source.model_kwargs.items() if key in harmless}
            if saved_quantization(config):
                # The run may have had transformers quantise its base.
                options["quantization_config"] = BitsAndBytesConfig.from_dict(config.quantization_config)
            trusted = replace(source, model_kwargs=options | {"trust_remote_code": trust_remote_code})
            model = trusted.build(auto_class, tokenizer)
    if blueprint["generation_config"]:
        base_of(model).generation_config = GenerationConfig.from_dict(blueprint["generation_config"])
    return model, tokenizer


def pack_files(*writers: Callable[[Path], object]) -> dict[str, str]:
    """The small files that `writers` put into a folder, as plain values that a checkpoint can hold."""
    with tempfile.TemporaryDirectory() as name:
        for write in writers:
            write(Path(name))
        files = (path for path in Path(name).rglob("*") if path.is_file())
        return {path.relative_to(name).as_posix(): path.read_bytes().decode(_BYTES_AS_TEXT) for path in files}


@contextmanager
def unpacked(files: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder with the files of `pack_files`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for file, content in files.items():
            if "\0" in file or folder not in (path := (folder / file).resolve()).parents:
                raise UserError(f"This checkpoint names a file outside its model's folder: {file}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode(_BYTES_AS_TEXT))
        yield folder
