"""Saving plain weights with the effect of an adapter, without touching the model that trains."""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from lightning_llm.compat.peft import follow_base_layers
from lightning_llm.modeling.loading.layers import layers_of
from lightning_llm.modeling.loading.lora import base_of, has_adapter, load_earlier, merge_in_place
from lightning_llm.modeling.loading.quantization import dequantize, kind_of, quantization_of, shape_of

INDEX = "model.safetensors.index.json"
SHARD_SIZE = 2 * 10**9
"""The bytes of a quantised model's weights that are whole at one time."""


def save_merged(model: Any, folder: Path, earlier: Path | None = None) -> None:
    """The model with its adapter, or with an `earlier` export of that. A quantised base is written as it is rounded."""
    if not has_adapter(model) and not quantization_of(model):
        base_of(model).save_pretrained(folder)
        return
    copied = _copy_on_host(model)
    if earlier is not None:
        load_earlier(copied, earlier)
    _save_in_shards(copied, folder, merge_in_place if has_adapter(model) else base_of)


def save_base(model: Any, folder: Path) -> None:
    """The model without its adapter."""
    _save_in_shards(_copy_on_host(model), folder, lambda copied: copied.unload())


def _copy_on_host(model: Any) -> Any:
    """Merging changes it, and unmerging would round the weights. Quantised ones are only read, so they are shared."""
    weights = {
        id(weight): weight if kind_of(weight) else nn.Parameter(weight.detach().to("cpu", copy=True), False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, weights | {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers()})


def _save_in_shards(model: Any, folder: Path, unwrap: Callable[[Any], PreTrainedModel]) -> None:
    """`model` is used up. Only one shard's quantised layers are in it at a time, and are made whole and unwrapped."""
    base = base_of(model)
    files: list[Path] = []
    dtype, shards = base.dtype, _shards(base)
    for name in (name for shard in shards for name in shard):
        base.set_submodule(name, nn.Identity())
    for number, shard in enumerate(shards, 1):
        names = list(shard)
        for name in names:
            base.set_submodule(name, shard.pop(name))
        dequantize(base, dtype)
        follow_base_layers(base)
        plain = unwrap(model)
        prefixes = tuple(f"{name}." for name in names) if files else ""
        own = {name: weight for name, weight in plain.state_dict().items() if name.startswith(prefixes)}
        if len(shards) == 1:
            plain.save_pretrained(folder, state_dict=own)
            return
        plain.save_pretrained(folder, state_dict=own, max_shard_size="1000GB")
        files.append((folder / "model.safetensors").rename(folder / f"part-{number}"))
        del own
        for name in names:
            base.set_submodule(name, nn.Identity())
    _write_index([path.rename(folder / shard_name(number, len(files))) for number, path in enumerate(files, 1)])


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def _shards(model: PreTrainedModel) -> list[dict[str, nn.Module]]:
    """The quantised layers of each shard, by name. The first shard also has all other weights."""

    def size_of(part: nn.Module) -> int:
        return sum(math.prod(shape_of(weight)) for weight in part.parameters()) * model.dtype.itemsize

    quantized = set(filter(quantization_of, layers_of(model)))
    shards: list[dict[str, nn.Module]] = [{}]
    filled = size_of(model) - sum(map(size_of, quantized))
    for name, layer in ((name, layer) for name, layer in model.named_modules() if layer in quantized):
        if filled + size_of(layer) > SHARD_SIZE:
            shards.append({})
            filled = 0
        shards[-1][name] = layer
        filled += size_of(layer)
    return shards


def _write_index(files: list[Path]) -> None:
    places: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            places |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": sum(path.stat().st_size for path in files)}, "weight_map": places}
    files[0].with_name(INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
