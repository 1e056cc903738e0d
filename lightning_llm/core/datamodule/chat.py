"""What the DataModules of conversations share: the template, and the rule for long ones."""

import os
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.hashing import digest
from lightning_llm.errors import require_choice
from lightning_llm.runtime.batch_info import step_of
from lightning_llm.text.chat.adapting import REASON
from lightning_llm.text.chat.examples import ChatOptions, TruncationMode
from lightning_llm.text.chat.template import ChatTemplate, with_template
from lightning_llm.text.packed import pack_row


class ChatDataModule(TaskDataModule):
    """Whole conversations, rendered by a chat template and packed into the budget.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        chat_template: `cortex`, a Jinja file, or the name of a chat model whose template to take. Special tokens that
            it needs are added, and exports keep it. Default: the tokenizer's own.
        chat_template_kwargs: Variables for the template, such as Cortex's `answer_tags: false`.
        truncation_mode: What becomes of a conversation above `max_length`: `keep_start`, `keep_end` or `drop`.
        templated: Plain strings in the records are already in the model's format: they get no template, and special
            tokens in them count as tokens. Off, a string is what the user or the assistant says.
    """

    _version = 2
    """Version 1 added no EOS where a template has no end token."""
    _has_adapted = False
    """Whether training has met what the template cannot express. Only then does an export's template adapt it."""

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        truncation_mode: TruncationMode = "keep_start",
        templated: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        require_choice(TruncationMode, truncation_mode=truncation_mode)
        self._template_choice = None if chat_template is None else os.fspath(chat_template)
        self.chat_template_kwargs = chat_template_kwargs
        self.truncation_mode = truncation_mode
        self.templated = templated
        self._date = date.today().isoformat()
        """What the template takes for today. A run keeps that of its first start."""

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        given = super().tokenizer
        choice = self._template_choice
        return given if choice is None else with_template(given, choice, self.chat_template_kwargs)

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            # The ranks may have started on either side of midnight.
            self._set_date(self.trainer.strategy.broadcast(self._date))
        super().setup(stage)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self._has_adapted and (step := step_of(batch)) is not None:
            self._has_adapted = any(REASON in note for tally in step.tallies.values() for note in tally.changed)
        return super().on_before_batch_transfer(batch, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {"date": self._date, "has_adapted": self._has_adapted}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_date(state_dict.get("date") or self._date_of_checkpoint())
        self._has_adapted = state_dict.get("has_adapted", True)
        super().load_state_dict(state_dict)

    def _date_of_checkpoint(self) -> str:
        """The likeliest for a run of the first release, which noted none."""
        path = Path((self.trainer and self.trainer.ckpt_path) or "")
        return date.fromtimestamp(path.stat().st_mtime).isoformat() if path.name and path.exists() else self._date

    def _set_date(self, day: str) -> None:
        if day != self._date:
            self._date = day
            self._forget()
            self._start_over(self._splits.pins)

    def _chat_options(self) -> ChatOptions:
        variables, has_clock = self.chat_template_kwargs, "strftime_now" in str(self.tokenizer.chat_template)
        # The date is left out where it changes nothing, so that the cache serves on any day.
        day = self._date if has_clock and ChatTemplate(self.tokenizer, variables).prints_date() else None
        return ChatOptions(self.max_length, self.truncation_mode, self.templated, variables, day, self._version > 1)

    def _task_settings(self) -> dict[str, Any]:
        return super()._task_settings() | {
            "chat_template": f"the text of hash {digest(self.tokenizer.chat_template)[:8]}"
        }


def pack_marked(sequences: list[tuple[NDArray[Any], NDArray[Any]]]) -> Batch:
    """One row from the ids of each sequence and whether each is trained."""
    labels = [np.where(trained, ids.astype(np.int64), IGNORE) for ids, trained in sequences]
    return pack_row([ids for ids, _ in sequences], labels)
