"""A user's `model_config` and `model_kwargs`: refusing what is misspelt, and filling in the vocabulary."""

import copy
import difflib
import inspect
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from lightning_llm.errors import UserError, suggestion
from lightning_llm.modeling.loading.vocabulary import vocabulary_size
from lightning_llm.modeling.state import quiet

# Settings that the code shared by all models reads, and that a config need not declare.
_UNDECLARED = {"head_dim", "partial_rotary_factor", "rope_scaling", "rope_theta", "tie_word_embeddings", "torch_dtype"}
_UNDECLARED |= {"classifier_dropout", "num_labels"}
_UNDECLARED |= {"attn_implementation", "experts_implementation", "per_layer_config", "use_cache", "vocab_size"}
_NONSENSE: Any = 1j
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ENCODER_TOKEN_IDS = ("cls_token_id", "sep_token_id")
_USUAL_KWARGS = ("dtype", "torch_dtype", "attn_implementation", "revision", "trust_remote_code")


def require_known_settings(given: Mapping[str, Any]) -> None:
    """Refuse a misspelt key. transformers keeps any key, so a misspelt size would build the default, of billions."""
    config_class = _class_of(given, "model_config")
    if _is_saved(given):
        return
    default = _default(config_class)
    known = _settings_of(config_class, given)
    for key in (key for key in given if key not in known):
        raise UserError(f'model_config: {config_class.model_type} has no setting "{key}".{suggestion(key, known)}')
    for name in (name for name in config_class.sub_configs if isinstance(given.get(name), Mapping)):
        part, place = given[name], f"model_config.{name}"
        # A part of a fixed class often bears the model_type of the whole.
        is_chosen = "model_type" in part and config_class.sub_configs[name] in (AutoConfig, PreTrainedConfig)
        part_class = _class_of(part, place) if is_chosen else type(getattr(default, name, None))
        # The model around a part reads keys from it that the part's own class does not declare.
        if issubclass(part_class, PreTrainedConfig) and not _is_saved(part):
            _refuse_near_misses(place, part, _settings_of(part_class, part))


def require_known_kwargs(option: str, given: Mapping[str, Any] | None) -> None:
    """Refuse only near misses among loading options, since any setting of the model's config may stand there too."""
    others = [key for key in given or () if not key.endswith("_implementation")]
    _refuse_near_misses(option, others, _USUAL_KWARGS)


def config_from(given: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedConfig:
    config_class = _class_of(given, "model_config")
    settings = copy.deepcopy({key: value for key, value in given.items() if key != "model_type"})
    if tokenizer is not None:
        text = settings.setdefault("text_config", {}) if "text_config" in config_class.sub_configs else settings
        _take_vocabulary(text, tokenizer, _is_saved(given), config_class)
    return config_class(**settings)


def _class_of(settings: Mapping[str, Any], place: str) -> type[PreTrainedConfig]:
    if not isinstance(model_type := settings.get("model_type"), str):
        raise UserError(f"{place} needs a model_type, such as llama, qwen3 or gpt2.")
    if model_type not in CONFIG_MAPPING:
        hint = suggestion(model_type, CONFIG_MAPPING.keys())
        raise UserError(f'{place}: transformers has no model_type "{model_type}".{hint}')
    return CONFIG_MAPPING[model_type]


def _is_saved(settings: Mapping[str, Any]) -> bool:
    """Whether transformers wrote this config. If so, it may hold keys of its authors' own."""
    return "transformers_version" in settings


def _default(config_class: type[PreTrainedConfig]) -> PreTrainedConfig | None:
    """The class's default config. Some classes have none, and raise whatever they like."""
    with quiet(), suppress(Exception):
        return config_class()
    return None


def _settings_of(config_class: type[PreTrainedConfig], given: Mapping[str, Any]) -> set[str]:
    """The settings that a config declares, and those of `given` that it or its model turns out to read."""
    declared = inspect.signature(config_class.__init__).parameters.keys() - {"self", "kwargs"}
    default = _default(config_class)
    held = {} if default is None else default.to_dict()
    known = {"model_type", *_UNDECLARED, *_TOKEN_IDS, *declared, *held, *config_class.attribute_map}
    others = {key for key in given.keys() - known if not _changes_config(config_class, key, held)}
    return known | (given.keys() - others) | (others and _read_by_model(config_class, given))


def _changes_config(config_class: type[PreTrainedConfig], key: str, default: Mapping[str, Any]) -> bool:
    """Whether the constructor reads `key`, such as ModernBERT's `local_rope_theta`, and does not merely keep it."""
    with quiet(), suppress(Exception):
        return config_class(**dict.fromkeys([key], _NONSENSE)).to_dict() != {**default, key: _NONSENSE}
    return True


def _read_by_model(config_class: Any, given: Mapping[str, Any]) -> set[str]:
    """The settings that a model reads from its config as it is built, such as DeBERTa's `position_buckets`."""
    names: set[str] = set()

    def note(config: object, name: str) -> Any:
        names.add(name)
        return config_class.__getattribute__(config, name)

    with quiet(), suppress(Exception), torch.device("meta"):
        config = config_from({**given, "model_type": config_class.model_type}, None)
        config.__class__ = type(config_class.__name__, (config_class,), {"__getattribute__": note})
        model_class: Any = MODEL_MAPPING[config_class]
        model_class(config)
    return names & given.keys()


def _refuse_near_misses(place: str, given: Iterable[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known and (near := difflib.get_close_matches(key, known, n=1, cutoff=0.8)):
            raise UserError(f'{place} has no setting "{key}". Did you mean {near[0]}?')


def _take_vocabulary(
    settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase, saved: bool, config_class: type[PreTrainedConfig]
) -> None:
    """Fit the vocabulary's size and token ids to the tokenizer. Ids of too small a vocabulary are another's."""
    size = vocabulary_size(tokenizer)
    fits = (settings.get("vocab_size") or size) >= size
    settings["vocab_size"] = max(settings.get("vocab_size") or 0, size)
    keeps_pad = saved and fits and "pad_token_id" in settings
    declared = inspect.signature(config_class.__init__).parameters
    for name in (*_TOKEN_IDS, *(name for name in _ENCODER_TOKEN_IDS if name in declared)):
        if not fits or name not in settings:
            settings[name] = getattr(tokenizer, name)
    # The pad id becomes the embedding's padding_idx, whose row starts at zero and never learns.
    if not keeps_pad and settings["pad_token_id"] in (tokenizer.eos_token_id, tokenizer.bos_token_id):
        settings["pad_token_id"] = None
