"""The base of the DataModules whose records are tokens."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.encoding import RecordEncoder
from lightning_llm.core.datamodule.planned import PlannedDataModule
from lightning_llm.core.datamodule.survey import samples_of
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.planning.packing import Packer, WholeRecords, default_budget, require_room
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError, require_positive
from lightning_llm.text.packed import pack_row
from lightning_llm.text.tokenization.tokenizer import load_tokenizer, tokenizer_digest


class TaskDataModule(PlannedDataModule):
    """Whole records packed into a budget of tokens, each once an epoch, in steps that do not depend on the hardware.

    A new task overrides `encode`, and `collate` if its batches are not packed rows of ids and labels.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        tokenizer: A Hub name, a folder, or `bytes`. Default: the model's, or `bytes` for a model from a config.
        max_length: The longest sequence, in tokens.
        batch_tokens: The budget of one micro-batch. Default: 4096, or `max_length` if that is more.
    """

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        max_length: int = 1024,
        batch_tokens: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        self._require_hooks_in_use()
        require_positive(max_length=max_length, batch_tokens=batch_tokens)
        self.max_length = max_length
        self.batch_tokens = default_budget(batch_tokens, max_length)
        require_room(self.max_length, self.batch_tokens)
        self._tokenizer = tokenizer

    def encode(self, record: Any) -> Mapping[str, Any] | None:
        """One record of a file as flat arrays by name, among them `input_ids`. Its result is cached
        until the code or a value that it uses changes.

        With `labels` (unshifted, -100 ignored), each label is a target of the loss; without, the record is one.
        Return `None` to leave a record out, and raise `ValueError` or `KeyError` for a malformed one. A record
        longer than `max_length` is left out. All three are counted.
        """
        raise NotImplementedError(f"{type(self).__name__} must override encode.")

    def collate(self, records: list[Mapping[str, NDArray[Any]]]) -> dict[str, Any]:
        """A micro-batch from what `encode` gave: sequences end to end in one row, and so is any other array."""
        labels = [record["labels"] for record in records] if "labels" in records[0] else None
        batch = pack_row([record["input_ids"] for record in records], labels)
        others = records[0].keys() - batch.keys()
        return batch | {name: torch.from_numpy(np.concatenate([record[name] for record in records])) for name in others}

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self._meet_current()
        if self._tokenizer is None:
            raise UserError("The data has no tokenizer. Set tokenizer to a Hub name, a folder or bytes.")
        self._tokenizer = load_tokenizer(self._tokenizer)
        return self._tokenizer

    def _require_hooks_in_use(self) -> None:
        """The built-in tasks encode and collate in bulk, and would pass over a subclass's own way."""
        for hook, caller in (("encode", "_encoder"), ("collate", "_collate")):
            if all(getattr(type(self), name) is not getattr(TaskDataModule, name) for name in (hook, caller)):
                raise UserError(
                    f"{type(self).__name__} overrides {hook}, which the DataModule of a built-in task never calls. "
                    "Derive it from TaskDataModule."
                )

    def _meet(self, module: object) -> None:
        if self._tokenizer is None:
            self._tokenizer = getattr(module, "tokenizer", None)

    def _encoder(self) -> Encoder:
        return RecordEncoder(self.encode, self.max_length, self._task_settings() | {"batch_tokens": None})

    def _packer(self) -> Packer:
        return WholeRecords(self.batch_tokens)

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return self.collate([record for (record,) in units])

    def _samples_of(self, batch: Batch) -> list[Sample]:
        return samples_of(batch, self.tokenizer)

    def _task_settings(self) -> dict[str, Any]:
        return super()._task_settings() | {"tokenizer": self._tokenizer_digest}

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)
