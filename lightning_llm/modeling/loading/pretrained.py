"""Get a transformers model from a name, a folder, an object or a config."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from lightning_llm.compat.transformers import has_class_for
from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.fake import is_faking
from lightning_llm.modeling.loading import quantization
from lightning_llm.modeling.loading.configs import config_from, require_known_settings
from lightning_llm.modeling.loading.vocabulary import fit_to_tokenizer

# transformers lists these as causal and not as masked models, yet by default every token sees the whole sequence.
_BIDIRECTIONAL = ("bert-generation", "cpmant", "xlnet")
HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "token", "subfolder", "local_files_only")


def load_model(
    auto_class: Any,
    model: str | os.PathLike[str] | PreTrainedModel | None,
    config: dict[str, Any] | None,
    tokenizer: PreTrainedTokenizerBase | None,
    kwargs: dict[str, Any],
    quantize: Callable[[PreTrainedModel], None] | None = None,
) -> PreTrainedModel:
    """The model that `model` names, or a new one from `config`, in float32 unless `kwargs` has a dtype.

    A model object is used in place, and keeps its dtype unless one is given. `quantize` meets the weights as they are
    saved, which are still mapped from their files, so the whole model is never in memory.
    """
    if (model is None) == (config is None):
        raise UserError("Set exactly one of model (to start from weights) and model_config (to start from scratch).")
    options = dict(kwargs)
    dtype = _dtype(options.pop("dtype", options.pop("torch_dtype", None)))
    if config is not None:
        loaded = _from_config(auto_class, config, tokenizer, options, dtype)
    elif isinstance(model, str | os.PathLike):
        if str(model).startswith("ms://"):
            model = model_folder(str(model), options.pop("revision", None), weights=not is_faking())
        dtype = dtype or torch.float32
        loaded = _from_pretrained(auto_class, model, options | {"dtype": "auto" if quantize else dtype})
    else:
        loaded = _from_object(auto_class, model, options, dtype)
    if quantization.quantization_of(loaded):
        quantization.adopt(loaded)
    elif quantize:
        quantize(loaded)
    if quantize and isinstance(dtype, torch.dtype):
        quantization.cast_floats(loaded, dtype, loaded.parameters())
    if tokenizer is not None:
        fit_to_tokenizer(loaded, tokenizer)
    return loaded


def position_limit(model: PreTrainedModel) -> int | None:
    """The longest sequence that the model's table of positions allows, or None if it has no such table."""
    config = model.config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return None
    if config.model_type == "mpt":  # Its ALiBi bias is built for a fixed length.
        return int(config.max_seq_len)
    declared = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not declared:
        return None
    embeddings = ((name, module) for name, module in model.named_modules() if isinstance(module, nn.Embedding))
    tables = [(name, module.weight, module.padding_idx) for name, module in embeddings]
    tables += [(name, buffer, None) for name, buffer in model.named_buffers() if buffer.ndim == 2]
    for path, table, padding in tables:
        name = path.rpartition(".")[2]
        if (name == "wpe" or "pos" in name) and len(table) >= declared:
            # RoBERTa's family counts positions from just after the padding index.
            return int(min(declared, len(table) - (0 if padding is None else padding + 1)))
    return None


def _dtype(given: object) -> torch.dtype | str | None:
    if given is None or given == "auto":
        return None if given is None else "auto"
    dtype = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UserError(f'model_kwargs: dtype "{given}" is not one of float32, bfloat16, float16, float64, auto.')
    return dtype


def _require_kind(auto_class: Any, config: PreTrainedConfig, place: str) -> None:
    """Refuse another kind of model. transformers would put a causal head on BERT, which then sees its own labels."""
    known = has_class_for(auto_class, config) or auto_class.__name__ in getattr(config, "auto_map", {})
    if auto_class is not modeling_auto.AutoModelForCausalLM:
        if not known:
            raise UserError(f"{place} is a {config.model_type} model, which {auto_class.__name__} cannot load.")
    elif not known or _sees_ahead(config):
        raise UserError(
            f"{place} is a {config.model_type} model, not a causal language model. "
            "Choose a decoder such as llama, qwen3 or gpt2."
        )


def _sees_ahead(config: PreTrainedConfig) -> bool:
    decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    encoder = type(config) in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING or config.model_type in _BIDIRECTIONAL
    return config.is_encoder_decoder or (encoder and not decoder)


def _has_no_masked_head(model: PreTrainedModel) -> bool:
    decodes = model.can_generate() and not _sees_ahead(model.config)
    known: object = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING.get(type(model.config), None)
    return decodes or (model.get_output_embeddings() is None and type(model) is not known)


def _from_object(auto_class: Any, model: Any, options: dict[str, Any], dtype: object) -> PreTrainedModel:
    if not isinstance(model, nn.Module) or not isinstance(getattr(model, "config", None), PreTrainedConfig):
        raise UserError(f"model is a {type(model).__name__}, but must be a name, a folder or a transformers model.")
    given: Any = model
    if auto_class is modeling_auto.AutoModelForCausalLM and (not given.can_generate() or _sees_ahead(given.config)):
        raise UserError(f"model is a {type(model).__name__}, not a causal language model with an output head.")
    if auto_class is modeling_auto.AutoModelForMaskedLM and _has_no_masked_head(given):
        raise UserError(f"model is a {type(model).__name__}, not a masked language model with an output head.")
    if isinstance(dtype, torch.dtype):
        quantization.cast_floats(model, dtype, model.parameters())
    if "attn_implementation" in options:
        try:
            given.set_attn_implementation(options["attn_implementation"])
        except (ValueError, ImportError) as error:
            raise UserError(f"model_kwargs: {one_line(error)}") from error
    ready: PreTrainedModel = given
    return ready


@asking_hub_once()
def _from_pretrained(auto_class: Any, model: str | os.PathLike[str], options: dict[str, Any]) -> PreTrainedModel:
    name = os.path.expanduser(model)  # noqa: PTH111  (Path would drop the "./" that marks a folder.)
    folder, place = Path(name), f'model "{model}"'
    meant_as_folder = not isinstance(model, str) or name.startswith((".", "/")) or name.count("/") > 1
    if folder.is_file():
        raise UserError(f"{place} is a file. Name a folder that holds config.json; export makes one of a checkpoint.")
    if meant_as_folder and not folder.is_dir():
        raise UserError(f"{place}: there is no such folder.")
    if folder.is_dir() and not (folder / options.get("subfolder", "") / "config.json").is_file():
        inner = f' Did you mean "{folder / "model"}"?' if (folder / "model" / "config.json").is_file() else ""
        raise UserError(f"{place} holds no config.json, so it is not a transformers model.{inner}")
    # Left unset, transformers stops to ask on the terminal, on every rank.
    options = {"trust_remote_code": False} | options
    # On a machine with a GPU it would also fetch code from the Hub for the layers, again at each change of mode.
    options = {"use_kernels": False} | options
    try:
        config = AutoConfig.from_pretrained(name, **{key: options[key] for key in HUB_OPTIONS if key in options})
        _require_kind(auto_class, config, place)
        if is_faking():
            return _without_weights(auto_class, config, options)
        if quantization.saved_quantization(options.get("quantization_config", config)):
            quantization.library()
            # It would go to the first GPU.
            options = {"device_map": "cpu"} | options
        loaded: PreTrainedModel = auto_class.from_pretrained(name, **options)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub client, safetensors and the config validator each have their own types.
        where = "cannot be loaded" if folder.is_dir() else "is not a folder and cannot be loaded from the Hub"
        raise UserError(f"{place} {where}: {one_line(error)}") from error
    return loaded


def _without_weights(auto_class: Any, config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    """What `from_pretrained` would build. As there, an option that names a setting of the config changes it."""
    kind = quantization.saved_quantization(options.get("quantization_config", config))
    config.update({name: value for name, value in options.items() if hasattr(config, name) and name != "dtype"})
    vars(config).pop("quantization_config", None)
    dtype = (config.dtype if options["dtype"] == "auto" else options["dtype"]) or torch.float32
    own = {name: options[name] for name in options.keys() & {"trust_remote_code", "attn_implementation"}}
    built: PreTrainedModel = auto_class.from_config(config, dtype=dtype, **own)
    if kind:
        quantization.quantize(built, kind)
    built.train(False)
    return built


def _from_config(
    auto_class: Any,
    given: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase | None,
    options: dict[str, Any],
    dtype: object,
) -> PreTrainedModel:
    require_known_settings(given)
    options = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    try:
        config = config_from(given, tokenizer)
        _require_kind(auto_class, config, "model_config")
        chosen = (config.dtype if dtype == "auto" else dtype) or torch.float32
        built: PreTrainedModel = auto_class.from_config(config, dtype=chosen, **options)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Sizes that do not fit together raise whatever the model's code happens to.
        raise UserError(
            f"model_config and model_kwargs give no {given['model_type']} model: {one_line(error)}"
        ) from error
    _require_padding_id(built)
    return built


def _require_padding_id(model: PreTrainedModel) -> None:
    offset = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
    if offset and getattr(model.config, "pad_token_id", 0) is None:
        raise UserError(
            f"model_config: {model.config.model_type} counts positions from its padding id, but the tokenizer has no "
            "padding token apart from its BOS and EOS. Choose a tokenizer that has one, or a model such as modernbert."
        )
