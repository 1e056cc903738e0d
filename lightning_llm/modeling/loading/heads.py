"""The head of a model that judges whole sequences: a classifier's, or a reward model's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.modeling.loading.lora import base_of, find_adapter
from lightning_llm.modeling.loading.pretrained import HUB_OPTIONS

_CLASS_SUFFIX = "ForSequenceClassification"


class SequenceHead(TypedDict):
    """The name of each output, and transformers' name for the kind of problem."""

    labels: list[str]
    problem_type: str


def head_settings(head: SequenceHead) -> dict[str, Any]:
    """As settings of a model's config."""
    names = dict(enumerate(head["labels"]))
    numbers = {name: number for number, name in names.items()}
    return {"id2label": names, "label2id": numbers, "problem_type": head["problem_type"]}


def head_of(model: Any) -> SequenceHead | None:
    """None for a model that judges no sequences."""
    kinds = type(base_of(model)).__mro__
    return _described(model.config) if any(kind.__name__.endswith(_CLASS_SUFFIX) for kind in kinds) else None


@asking_hub_once()
def saved_head(name: str, options: Mapping[str, Any]) -> SequenceHead | None:
    """The head that a folder or a Hub name holds weights for. A name that cannot be read is explained by loading it."""
    if (adapter := find_adapter(name, options)) is not None:
        noted: SequenceHead | None = notes_of(adapter.folder).get("head")
        return noted
    hub: dict[str, Any] = {"trust_remote_code": False} | {key: options[key] for key in options.keys() & HUB_OPTIONS}
    with suppress(Exception):
        source = model_folder(name, hub.pop("revision", None), weights=False) if name.startswith("ms://") else name
        config = AutoConfig.from_pretrained(os.path.expanduser(source), **hub)  # noqa: PTH111
        return _described(config) if any(kind.endswith(_CLASS_SUFFIX) for kind in config.architectures) else None
    return None


def fit_head(model: PreTrainedModel, head: SequenceHead, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Name the outputs, and tell the model its padding token, without which a decoder takes no batch."""
    if (own := head_of(model)) is None or len(own["labels"]) != len(head["labels"]):
        found = "no head for sequences" if own is None else f"{len(own['labels'])} outputs"
        raise UserError(
            f"The task needs a head of {len(head['labels'])} output(s), but this {type(model).__name__} has {found}. "
            "Give model as a name or a folder, and it gets a new head."
        )
    model.config.update(head_settings(head))
    if tokenizer is not None:
        config = model.config.get_text_config()
        choices = tokenizer.pad_token_id, getattr(config, "pad_token_id", None), tokenizer.eos_token_id
        config.pad_token_id = next((token for token in choices if token is not None), None)


def head_modules(model: PreTrainedModel) -> list[str]:
    """What trains whole beside an adapter. BERT's pooler counts, as a masked language model is saved without one."""
    pooler = getattr(model.base_model, "pooler", None)
    parts = {part for part in model.children() if part is not model.base_model} | {pooler}
    return [name for name, part in model.named_modules() if part in parts and any(True for _ in part.parameters())]


def _described(config: PreTrainedConfig) -> SequenceHead:
    names = [str(name) for _, name in sorted((config.id2label or {}).items())]
    usual = "regression" if len(names) == 1 else "single_label_classification"
    return {"labels": names, "problem_type": config.problem_type or usual}
