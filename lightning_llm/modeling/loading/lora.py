"""LoRA through peft: adding an adapter, reading one, and merging it."""

import copy
import dataclasses
import json
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils.peft_utils import find_adapter_config_file

from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError, import_extra, one_line, require_choice, suggestion
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.modeling.loading.pretrained import HUB_OPTIONS
from lightning_llm.modeling.loading.quantization import Quantization, import_without_download
from lightning_llm.modeling.loading.vocabulary import separate_head_bias
from lightning_llm.modeling.state import seeded

_DEFAULT_RANK = 16
_ROWS = "trainable_tokens_delta"
_OF_AN_ADAPTER = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt"]
_BESIDE_IT = ["base/*", "checkpoint-*"]
_OTHER_NAMES = {"rank": "r", "lora_rank": "r", "lora_r": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
# peft's other ways to start an adapter rewrite the frozen weights, which a checkpoint leaves out.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


class SavedAdapter(NamedTuple):
    folder: Path
    config: dict[str, Any]
    base: str


def lora_settings(lora: Any) -> dict[str, Any] | None:
    """The `lora` option as plain values, or None if it is off. A `LoraConfig` gives its changed settings."""
    if lora is None or lora is False:
        return None
    defaults = _peft().LoraConfig().to_dict()
    if isinstance(lora, _peft().LoraConfig):
        lora = {
            key: value for key, value in lora.to_dict().items() if value != defaults[key] or key in ("r", "lora_alpha")
        }
    if lora is not True and not isinstance(lora, Mapping):
        raise UserError("lora takes true, or settings of peft's LoraConfig such as {r: 16}.")
    settings = {} if lora is True else dict(lora)
    for name in settings.keys() - {field.name for field in dataclasses.fields(_peft().LoraConfig)}:
        hint = suggestion(_OTHER_NAMES.get(name, name), defaults)
        raise UserError(f'lora: LoraConfig has no setting "{name}".{hint}')
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise UserError("lora: init_lora_weights must be true, false, gaussian or orthogonal.")
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=sorted))
    return plain


def lora_for(quantize: Quantization | None, lora: Any) -> Any:
    """The `lora` option, which is on by default for a quantised base."""
    if quantize is None:
        return lora
    require_choice(Quantization, quantize=quantize)
    if lora is False:
        raise UserError("quantize is set and lora is off, but quantised weights cannot train. Change one.")
    return True if lora is None else lora


def has_adapter(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, _peft().PeftModel)


def base_of(model: Any) -> PreTrainedModel:
    """The transformers model, with the adapter's layers in it if there is one."""
    base: PreTrainedModel = model.get_base_model() if has_adapter(model) else model
    return base


def add_adapter(model: Any, settings: Mapping[str, Any], new_tokens: range, head: Sequence[str] = ()) -> Any:
    """Freeze the model and add an adapter. The rows of its new tokens train too, and so do the modules of a `head`."""
    defaults: dict[str, Any] = {
        "r": _DEFAULT_RANK,
        "lora_alpha": 2 * settings.get("r", _DEFAULT_RANK),
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM" if model.can_generate() else None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    if new_tokens and not settings.get("modules_to_save"):
        defaults["trainable_token_indices"] = _in_each_table(model, new_tokens)
    if head:
        settings = {
            "task_type": "SEQ_CLS",
            **settings,
            "modules_to_save": [*head, *(settings.get("modules_to_save") or ())],
        }
    import_without_download()
    try:
        return _peft().get_peft_model(model, _peft().LoraConfig(**defaults | dict(settings)))
    except (ValueError, TypeError) as error:
        raise UserError(f"lora: {one_line(error)}") from error


def trained_rows(model: Any) -> list[int]:
    """The tokens whose rows of the embeddings train beside the adapter."""
    rows = getattr(model.active_peft_config, "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, Mapping) else rows)


def trains_whole_tables(model: Any) -> bool:
    """Whether the embeddings or the head have an adapter of their own, or are among the `modules_to_save`."""
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    weights = (item for table in tables for item in table.named_parameters())
    return any(weight.requires_grad and _ROWS not in name for name, weight in weights)


def with_trained_rows(model: Any, rows: Collection[int]) -> Any:
    """The same adapter on the same base, with the rows of these tokens and no others. `model` is used up."""
    if set(before := trained_rows(model)) == set(rows):
        return model
    config, after = copy.deepcopy(model.active_peft_config), sorted(set(rows))
    learnt = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    base = model.unload()
    config.trainable_token_indices = _in_each_table(base, after) if after else None
    with seeded(0, torch.device("cpu")), warnings.catch_warnings(action="ignore"):
        model = _peft().get_peft_model(base, config)
    kept = [row for row in after if row in before]
    for name, weight in model.named_parameters():
        if name in learnt and _ROWS in name:
            weight.data[[after.index(row) for row in kept]] = learnt[name][[before.index(row) for row in kept]]
        elif name in learnt:
            weight.data = learnt[name]
    return model


@asking_hub_once()
def find_adapter(name: str, options: Mapping[str, Any]) -> SavedAdapter | None:
    """The adapter that a folder or a Hub name stands for, if it is not a whole model."""
    folder = expand_home(name)
    if not folder.is_dir():
        hub = {key: options[key] for key in HUB_OPTIONS if key in options and key != "trust_remote_code"}
        try:
            found = None if name.startswith((".", "/", "ms://")) else find_adapter_config_file(name, **hub)
        except (OSError, ValueError):
            # Loading it as a model meets the same fault, and explains it.
            return None
        if found is None:
            return None
        folder = Path(snapshot_download(name, allow_patterns=_OF_AN_ADAPTER, ignore_patterns=_BESIDE_IT, **hub))
    if (folder / "config.json").is_file() or not (path := folder / "adapter_config.json").is_file():
        return None
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error
    if not config.get("base_model_name_or_path"):
        raise UserError(f"{path} names no base model. Set its base_model_name_or_path.")
    return SavedAdapter(folder, config, str(notes_of(folder).get("base", config["base_model_name_or_path"])))


def load_adapter(model: Any, adapter: SavedAdapter, settings: Mapping[str, Any] | None) -> Any:
    """Put a saved adapter on `model`. With `settings` it trains on. Without, it is merged and all weights train."""
    for name, value in (settings or {}).items():
        saved = adapter.config.get(name)
        same = sorted(saved) == sorted(value) if isinstance(saved, list) and isinstance(value, list) else saved == value
        if not same and name != "lora_dropout" and value != "all-linear":
            raise UserError(
                f"lora: {name} is {value}, but the adapter in {adapter.folder} has {saved}. "
                "Set lora to true to go on with that adapter, or start from its merged export."
            )
    import_without_download()
    try:
        config = _peft().PeftConfig.from_pretrained(adapter.folder)
        config.base_model_name_or_path = adapter.base
        if settings and "lora_dropout" in settings:
            config.lora_dropout = settings["lora_dropout"]
        adapted = _peft().PeftModel.from_pretrained(model, str(adapter.folder), config=config, is_trainable=True)
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(
            f"The adapter in {adapter.folder} cannot be put on {adapter.base}: {one_line(error)}"
        ) from error
    return adapted if settings is not None else merge_in_place(adapted).requires_grad_()


def load_earlier(model: Any, adapter: Path) -> None:
    """Put the weights of an earlier export of the model's adapter in place of its own."""
    _peft().set_peft_model_state_dict(model, _peft().load_peft_weights(str(adapter), device="cpu"))


def snapshot(model: PreTrainedModel) -> PreTrainedModel:
    """The model as it is now. Weights that never train are not copied, so with an adapter this costs only its size."""
    constant = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, constant)


def _in_each_table(model: Any, rows: Iterable[int]) -> dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return {name: list(rows) for name, module in model.named_modules() if module in tables}


def merge_in_place(model: Any) -> PreTrainedModel:
    # Without a head there is no tie, and a speech model may have no table of tokens at all.
    tables = [] if (head := model.get_output_embeddings()) is None else [model.get_input_embeddings(), head]
    if any(hasattr(table, "lora_A") for table in tables) and tables[0].weight is tables[-1].weight:
        # What is merged into one side of a tie would reach the other too.
        head = getattr(tables[-1], "base_layer", tables[-1])
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    # peft warns of adapters on tied embeddings, though both sides of the tie get the same rows here.
    with warnings.catch_warnings(action="ignore"):
        plain: PreTrainedModel = model.merge_and_unload()
    head = plain.get_output_embeddings()
    if head is not None and not head.weight.equal(plain.get_input_embeddings().weight):
        plain.config.tie_word_embeddings = False
        separate_head_bias(plain)
    return plain


def _peft() -> Any:
    return import_extra("peft", "lora", "LoRA")
