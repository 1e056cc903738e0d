"""The base of the DataModules of conversations: the template, and the rule for long ones."""

import os
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.options import DataOptions, Inputs, TokenizerChoice
from lightning_llm.data.dataset import IGNORE
from lightning_llm.data.encoding import Columns
from lightning_llm.data.hashing import digest
from lightning_llm.errors import require_choice
from lightning_llm.text.chat.examples import ChatOptions, TruncationMode
from lightning_llm.text.chat.template import ChatTemplate, with_template

SIDES = ("chosen", "rejected")
SIDE_COLUMNS = [f"{side}_{name}" for side in SIDES for name in ("input_ids", "labels")]
"""Those of a pair of answers, each with its prompt."""


class ChatDataModule(TaskDataModule):
    """Whole conversations, rendered by a chat template and packed into the budget.

    Args:
        train: A file, folder, glob, URL, `Source`, `Dataset` or `DataFrame`, or a list of them or of records.
        chat_template: `cortex`, a Jinja file, or the name of a chat model whose template to take. Special tokens that
            it needs are added, and exports keep it. Default: the tokenizer's own.
        chat_template_kwargs: Variables for the template, such as Cortex's `answer_tags: false`.
        truncation_mode: What becomes of a conversation above `max_length`: `keep_start`, `keep_end` or `drop`.
        templated: Plain strings in the records are already in the model's format: they get no template, and special
            tokens in them count as tokens. Off, a string is what the user or the assistant says.
    """

    state_version = 2
    """Version 1 added no EOS where a template has no end token, and rewrote none of `text.chat.shapes`."""

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        truncation_mode: TruncationMode = "keep_start",
        templated: bool = False,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(train, **kwargs)
        require_choice(TruncationMode, truncation_mode=truncation_mode)
        self.chat_template_kwargs = chat_template_kwargs
        self.truncation_mode = truncation_mode
        self.templated = templated
        self._template_choice = None if chat_template is None else os.fspath(chat_template)
        self._date = date.today().isoformat()
        """What the template takes for today. A run keeps that of its first start."""

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs or {}

    def chat_options(self) -> ChatOptions:
        """For a task's `make_encoder`."""
        variables, has_clock = self.chat_template_kwargs, "strftime_now" in str(self.tokenizer.chat_template)
        # The date is left out where it changes nothing, so that the cache serves on any day.
        day = self._date if has_clock and ChatTemplate(self.tokenizer, variables).prints_date() else None
        is_new = self.data_pipeline.version > 1
        return ChatOptions(self.max_length, self.truncation_mode, self.templated, variables, day, is_new, is_new)

    def make_tokenizer(self, given: TokenizerChoice) -> PreTrainedTokenizerBase:
        tokenizer, choice = super().make_tokenizer(given), self._template_choice
        return tokenizer if choice is None else with_template(tokenizer, choice, self.chat_template_kwargs)

    def resume_settings(self) -> dict[str, Any]:
        template = f"the text of hash {digest(self.tokenizer.chat_template)[:8]}"
        return super().resume_settings() | {"chat_template": template}

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            # The ranks may have started on either side of midnight.
            self._set_date(self.trainer.strategy.broadcast(self._date))
        super().setup(stage)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {"date": self._date}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_date(state_dict.get("date") or self._date_of_checkpoint())
        super().load_state_dict(state_dict)

    def _date_of_checkpoint(self) -> str:
        """The likeliest date for a run of the first release, which noted none."""
        path = Path((self.trainer and self.trainer.ckpt_path) or "")
        return date.fromtimestamp(path.stat().st_mtime).isoformat() if path.name and path.exists() else self._date

    def _set_date(self, day: str) -> None:
        if day != self._date:
            self._date = day
            self.forget()


def labels_of(ids: NDArray[Any], trained: NDArray[Any]) -> NDArray[np.int32]:
    """Labels from ids and their `trained` flags, which a chat encoder stores because they take less room."""
    return np.where(trained, ids.astype(np.int32), np.int32(IGNORE))


def expand_sides(stored: Columns) -> Columns:
    """The `SIDE_COLUMNS` of a pair, from the form in which its encoder stores it."""
    ids = {f"{side}_input_ids": stored[side] for side in SIDES}
    return ids | {f"{side}_labels": labels_of(stored[side], stored[f"{side}_trained"]) for side in SIDES}


def shared_length(pair: Columns) -> int:
    """The leading tokens that both sides have in common, and of which none predicts a label."""
    size = min(len(pair[name]) for name in SIDE_COLUMNS)
    chosen, chosen_labels, rejected, rejected_labels = (pair[name][:size] for name in SIDE_COLUMNS)
    predicts = (chosen_labels[1:] != IGNORE) | (rejected_labels[1:] != IGNORE)
    return int(np.append((chosen != rejected)[:-1] | predicts, True).argmax())
