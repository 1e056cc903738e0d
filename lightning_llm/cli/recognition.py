"""Which tasks suit a user's model and records. The tasks' own DataModules judge a sample, in any of their shapes."""

from itertools import islice
from pathlib import PurePath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from transformers import (
    AutoModel,
    AutoModelForCTC,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    PreTrainedTokenizerBase,
)

import lightning_llm
from lightning_llm.cli.init import TASKS
from lightning_llm.compat.transformers import has_class_for
from lightning_llm.data.formats import Malformed, ReadOptions, is_data_file, open_reader
from lightning_llm.data.rotating import RotatingFiles
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.modeling.fake import faking
from lightning_llm.modeling.loading.lora import find_adapter
from lightning_llm.modeling.loading.pretrained import load_model, position_limit
from lightning_llm.modeling.loading.source import ModelSource, export_in
from lightning_llm.text.fields import folded

CHAT_TASKS = ("dpo", "kto", "sft", "grpo", "reward")
# In each, a task comes before those that would read its records too and ignore a part of them.
_OF_DECODERS = ("dpo", "kto", "sft", "classification", "pretrain", "grpo", "reward")
_OF_ENCODERS = ("classification", "mlm")
# A corpus for pretraining often has a `score` or a `category`, so only these names put classification first.
_LABELS = {"label", "labels", "class", "target"}
_SAMPLED = 100


class Model(NamedTuple):
    """What is known of a model without its weights. A speech model has no `tokenizer` here."""

    name: str
    tasks: tuple[str, ...]
    parameters: int
    positions: int | None
    sees_images: bool
    tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def named(cls, name: str) -> "Model":
        adapter = find_adapter(place := export_in(name), {})
        with faking(as_on_gpu=False):
            model = load_model(AutoModel, adapter.base if adapter else place, None, None, {})
        config, size = model.config, model.num_parameters()
        if config.model_type == "whisper" or has_class_for(AutoModelForCTC, config):
            return cls(name, ("asr",), size, None, False, None)
        is_encoder = has_class_for(AutoModelForMaskedLM, config) and not getattr(config, "is_decoder", False)
        tasks, sees = _OF_ENCODERS if is_encoder else _OF_DECODERS, has_class_for(AutoModelForImageTextToText, config)
        return cls(name, tasks, size, position_limit(model), sees, ModelSource(place).tokenizer(place))

    def data_settings(self, task: str) -> dict[str, Any]:
        """What the task's DataModule needs to suit this model."""
        if self.tokenizer is None:
            return {}
        usual = 512 if task in _OF_ENCODERS else 2048
        settings: dict[str, Any] = {"max_length": min(usual, self.positions or usual)}
        if task == "grpo":
            # The completion needs positions too.
            settings["max_length"] //= 2
        return settings | (
            {"chat_template": "cortex"} if task in CHAT_TASKS and not self.tokenizer.chat_template else {}
        )


def sample_of(source: Source) -> list[Any]:
    """The first records of the first file."""
    files = RotatingFiles(source)
    readable = [number for number, name in enumerate(files.names) if is_data_file(PurePath(name).name)]
    first = files[(number := min(readable, default=0)) : number + 1]
    records = open_reader(first[0], first.names[0], ReadOptions(source.encoding, separator=0)).records()
    values = [record.value for record in islice(records, _SAMPLED)]
    if not (whole := [value for value in values if not isinstance(value, Malformed)]):
        raise UserError(
            f"{first.names[0]} holds no record that can be read{f': {values[0].reason}' if values else ''}."
        )
    return [value.tolist() if hasattr(value, "tolist") else value for value in whole]


def suiting_tasks(model: Model, sample: list[Any], columns: dict[str, Any] | None) -> list[str]:
    """Those that can train on most of the sample, the likeliest first."""
    found = [task for task in model.tasks if _reads(task, model, Source(sample, columns=columns))]
    names = {name for record in sample if isinstance(record, dict) for name in folded(record)}
    is_labelled = bool(_LABELS & {*names, *(columns or {}).values()})
    return sorted(found, key=lambda task: task == "classification" and not is_labelled)


def _reads(task: str, model: Model, sample: Source) -> bool:
    with TemporaryDirectory() as cache:
        settings = model.data_settings(task) | {"tokenizer": model.tokenizer, "cache_dir": cache, "dedup": False}
        data = getattr(lightning_llm, TASKS[task].data)(sample, max_bad_fraction=0.5, **settings)
        try:
            return bool(data.report()["records_kept"])
        except UserError:
            return False
