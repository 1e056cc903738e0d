"""What the DataModules of conversations share: the template, and the rule for long ones."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.datamodules.base import TaskDataModule
from lightning_llm.datamodules.corpora import Inputs
from lightning_llm.engine.dataset import IGNORE, Batch
from lightning_llm.engine.hashing import digest
from lightning_llm.errors import require_choice
from lightning_llm.text.chat import ChatOptions, TruncationMode
from lightning_llm.text.packed import pack_row
from lightning_llm.text.template import with_template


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

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        given = super().tokenizer
        choice = self._template_choice
        return given if choice is None else with_template(given, choice, self.chat_template_kwargs)

    def _chat_options(self) -> ChatOptions:
        return ChatOptions(self.max_length, self.truncation_mode, self.templated, self.chat_template_kwargs)

    def _task_settings(self) -> dict[str, Any]:
        return super()._task_settings() | {
            "chat_template": f"the text of hash {digest(self.tokenizer.chat_template)[:8]}"
        }


def pack_marked(sequences: list[tuple[NDArray[Any], NDArray[Any]]]) -> Batch:
    """One row from the ids of each sequence and whether each is trained."""
    labels = [np.where(trained, ids.astype(np.int64), IGNORE) for ids, trained in sequences]
    return pack_row([ids for ids, _ in sequences], labels)
