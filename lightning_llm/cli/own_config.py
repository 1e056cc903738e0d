"""A first config for a user's own data and model, which is tried on the start of that data before it is written."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

import lightning_llm
from lightning_llm.cli.init import TASKS
from lightning_llm.cli.recognition import Model, sample_of, suiting_tasks
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.source import Source, scheme_of
from lightning_llm.data.stats import DataStats, total
from lightning_llm.demos.models import with_demo_model
from lightning_llm.errors import UserError
from lightning_llm.text.fields import folded

# Parameters from which a model trains with LoRA, and with gradient checkpointing too.
_LARGE, _LARGER = 500e6, 2e9
_MOST_HELD_OUT, _HELD_OUT_SHARE = 200, 0.05
_MOST_BATCHES_PER_STEP, _WANTED_STEPS, _EPOCHS_OF_LITTLE_DATA = 16, 100, 3


class OwnConfig:
    """`task` is the chosen one, `others` would read the records too, and `held_out` is the size of validation."""

    def __init__(self, options: Namespace, folder: Path) -> None:
        self._folder, self._options = folder, options
        self._model = model = Model.named(with_demo_model(options.model))
        if options.task and options.task not in model.tasks:
            raise UserError(f"{options.model} cannot train for {options.task}. It suits {', '.join(model.tasks)}.")
        source = Source(options.data, encoding=options.encoding)
        self._sample = [] if model.tokenizer is None else sample_of(source)
        suiting = suiting_tasks(model, self._sample, options.columns) if self._sample else []
        # Without a task that suits, the usual one is tried, and its error says what the records lack.
        self.task: str = options.task or next(iter(suiting), "sft" if "sft" in model.tasks else model.tasks[0])
        self._is_answered = "sft" in suiting or bool(self._answers())
        self.others = [task for task in suiting if task != self.task and (task != "grpo" or self._answers())]
        self._shows_images = model.sees_images and self.task == "sft" and "sft" not in suiting
        stats, batch_size = self._first_window()
        self.held_out = min(int(stats.records_kept * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        self._batches = stats.tokens // batch_size

    def text(self, name: str) -> str:
        """As YAML, with a run folder of this name. Paths inside the config's folder are relative to it."""
        task = TASKS[self.task]
        epochs = _EPOCHS_OF_LITTLE_DATA if self._batches < _WANTED_STEPS else task.epochs
        data = self._data_settings(self._from_folder) | {"val_size": self.held_out or None}
        data["batches_per_step"] = min(max(epochs * self._batches // _WANTED_STEPS, 1), _MOST_BATCHES_PER_STEP)
        config = {
            "model": {
                "class_path": f"lightning_llm.{task.module}",
                "init_args": self._model_settings(self._from_folder),
            },
            "data": {"class_path": f"lightning_llm.{task.data}", "init_args": data},
            "trainer": {"default_root_dir": f"runs/{name}", "max_epochs": epochs, "gradient_clip_val": 1.0},
            "save_every": 100,
            "validate_every": 100,
        }
        heading = (
            "# The learning rate is the task's default. These list every option:\n"
            f"#   lightning-llm fit --model.help lightning_llm.{task.module}\n"
            f"#   lightning-llm fit --data.help lightning_llm.{task.data}\n"
        )
        parts = (yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True) for key, value in config.items())
        return "\n".join([heading, *parts])

    def _first_window(self) -> tuple[DataStats, int]:
        """The counts of the records that training would begin with, and the budget of a micro-batch."""
        task, settings = TASKS[self.task], self._data_settings(str)
        if isinstance(settings["train"], dict):
            settings["train"] = Source(**settings["train"])
        data = getattr(lightning_llm, task.data)(**settings)
        data.introduce(ModelInfo.of(getattr(lightning_llm, task.module)(**self._model_settings(str))))
        try:
            stats = total(next(data.data_pipeline.stream().corpus.epoch()).stats)
        except UserError as error:
            raise UserError(
                f"{error} This tried --task {self.task}. Other names for fields go in --columns."
            ) from error
        return stats, getattr(data, "batch_frames", data.batch_tokens)

    def _model_settings(self, path: Callable[[str], str]) -> dict[str, Any]:
        size = self._model.parameters
        settings: dict[str, Any] = {"model": path(self._options.model)}
        settings |= {"language": self._options.language} if self._options.language else {}
        settings |= {"lora": True} if size >= _LARGE else {}
        settings |= {"gradient_checkpointing": True} if size >= _LARGER else {}
        if self.task == "grpo":
            length = min(256, self._model.data_settings("grpo")["max_length"])
            settings |= {"reward_funcs": [f"lightning_llm.{self._reward()}"], "max_completion_length": length}
        return settings | {"schedule": "cosine", "warmup_steps": 0.05}

    def _data_settings(self, path: Callable[[str], str]) -> dict[str, Any]:
        options, train = self._options, path(self._options.data)
        settings = {"train": {"path": train, "encoding": options.encoding} if options.encoding else train}
        settings |= {"columns": options.columns} if options.columns else {}
        settings |= {"processor": path(options.model)} if self._shows_images else {}
        settings |= self._model.data_settings(self.task)
        return settings | ({"batch_tokens": 2048} if "max_length" in settings else {})

    def _answers(self) -> list[str]:
        columns = self._options.columns or {}
        names = ["answer", "solution", *(their.lower() for their, our in columns.items() if our == "answer")]
        records = [folded(record) for record in self._sample if isinstance(record, dict)]
        return [str(record[name]) for record in records for name in names if name in record]

    def _reward(self) -> str:
        """Answers that end in a number are compared by it, and any others as a whole."""
        if not self._is_answered:
            raise UserError(
                "The records are prompts without answers, so GRPO needs a reward function of your own. "
                "Start from configs/recipes/gsm8k.yaml, which `lightning-llm init DIR` writes."
            )
        answers = self._answers()
        numbers = [score for score in lightning_llm.numeric_answer_reward(answers, answers) if score]
        return "numeric_answer_reward" if len(numbers) > len(answers) / 2 else "exact_match"

    def _from_folder(self, name: str) -> str:
        """A local path as it is seen from the config's folder, and a URL or a Hub name as it is."""
        is_data = name == self._options.data
        if scheme_of(Source(name)) or not (is_data or expand_home(name).is_dir()):
            return name
        path, folder = expand_home(name).absolute(), self._folder.absolute()
        return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
