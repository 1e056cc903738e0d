"""What a module notes of its training, for the model card of its exports."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_llm.data.stream import Step
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.card import Facts, hub_name, public
from lightning_llm.modeling.loading.exports import notes_of

_OF_TRAINER = ("max_steps", "max_epochs", "gradient_clip_val", "precision")
_NOT_OF_TRAINING = ("model", "sample_prompts", "sample_max_new_tokens", "sample_temperature")


class History:
    """`facts` are plain values that hold nothing private, so a checkpoint keeps them as they are."""

    def __init__(self, facts: Facts | None = None) -> None:
        self.facts: Facts = facts or {}

    def begin(self, module: Any, base_model: str | None, learning_rate: float) -> None:
        trainer, data = module.trainer, module.trainer.datamodule
        described = data.description() if hasattr(data, "description") and hasattr(data, "data_pipeline") else {}
        own = {name: value for name, value in module.hparams.items() if name not in _NOT_OF_TRAINING}
        of_trainer = {name: value for name in _OF_TRAINER if (value := getattr(trainer, name)) != -1}
        settings = {"model": own | {"learning_rate": learning_rate}, "data": described.pop("settings", {})}
        self.facts = self.facts | {
            "module": type(module).__name__,
            "base_model": ancestor_of(base_model),
            "settings": public(settings | {"trainer": of_trainer}),
            "data": self.facts.get("data", {}) | described,
        }

    def note_step(self, number: int, step: Step | None) -> None:
        self.facts = self.facts | {"step": number}
        if step is not None and step.before.start.epoch == 0:
            counts = {label: {"records": own.records_kept, "tokens": own.tokens} for label, own in step.stats.items()}
            self.facts["data"] = self.facts["data"] | {"sources": counts, "whole_epoch": step.all_counted}

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        telling = {name: float(v) for name, v in metrics.items() if name == "train/loss" or name.startswith("val/")}
        known = self.facts.get("metrics", {}) | telling
        self.facts = self.facts | {"metrics": {name: value for name, value in known.items() if math.isfinite(value)}}


def ancestor_of(model: str | None) -> str | None:
    """The model's name on the Hub, or for an export of an earlier stage, that of the model which that began with."""
    if model and (folder := Path(model).expanduser()).is_dir():
        with suppress(UserError):
            return hub_name(notes_of(folder).get("card", {}).get("base_model"))
    return hub_name(model)
