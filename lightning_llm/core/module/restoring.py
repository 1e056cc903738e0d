"""From a checkpoint back to its model. With LoRA the frozen weights come from where the run took them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.blueprint import rebuild
from lightning_llm.modeling.loading.quantization import narrow
from lightning_llm.modeling.loading.source import ModelSource, fingerprint
from lightning_llm.runtime.checkpoint_state import module_state

_PREFIX = "model."


def frozen_weights(model: PreTrainedModel) -> dict[str, Any]:
    """By their names in a module's checkpoint. A tied weight has two."""
    weights = model.named_parameters(remove_duplicate=False)
    return {_PREFIX + name: weight for name, weight in weights if not weight.requires_grad}


def frozen_fingerprint(model: PreTrainedModel) -> str:
    return fingerprint([weight for weight in model.parameters() if not weight.requires_grad])


def add_frozen_weights(checkpoint: dict[str, Any], model: PreTrainedModel, found: str) -> None:
    """Complete a LoRA checkpoint from `model`, whose frozen weights have the fingerprint `found`."""
    if (base := module_state(checkpoint).get("base")) is None:
        return
    if found != base["fingerprint"]:
        raise UserError(
            f"The weights of {base['model'] or 'the model'} are not those that this checkpoint's adapter was trained "
            "on. Put the original model back, or start a new run."
        )
    checkpoint["state_dict"] = frozen_weights(model) | checkpoint["state_dict"]


def restore(checkpoint: dict[str, Any], trust_remote_code: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The trained model and its tokenizer."""
    state = module_state(checkpoint)
    model, tokenizer = rebuild(state["blueprint"], trust_remote_code, _source_of_base(state))
    add_frozen_weights(checkpoint, model, frozen_fingerprint(model))
    if (state.get("base") or {}).get("is_narrowed"):
        narrow(model)
    weights = checkpoint["state_dict"].items()
    model.load_state_dict({name.removeprefix(_PREFIX): value for name, value in weights if name.startswith(_PREFIX)})
    return model, tokenizer


def _source_of_base(state: Mapping[str, Any]) -> ModelSource | None:
    if (base := state.get("base")) is None:
        return None
    source = replace(ModelSource(**state["origin"]), model=base["model"], model_kwargs=base["model_kwargs"])
    if source.lora is None or not (source.model or source.model_config):
        raise UserError(
            "This checkpoint holds only an adapter, and its model was given as an object. "
            "Build the module from that object again, pass the checkpoint as ckpt_path, and call the module's export."
        )
    return source
