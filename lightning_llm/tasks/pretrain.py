"""Pretraining a causal language model."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.module.distillation import use_teacher
from lightning_llm.core.module.metrics import Sums, by_record, with_count
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import Inputs, ModuleOptions, TextOptions
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder
from lightning_llm.data.hashing import Ints
from lightning_llm.data.options import Dedup
from lightning_llm.data.planning.best_fit import WholeDocuments
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.stream import Unit
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.runtime.batch_info import info_of, step_of
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.packed import sequences_of
from lightning_llm.text.tokenization.byte_counts import bytes_of_tokens


class PretrainDataModule(TaskDataModule):
    """Documents with an EOS after each, packed by best fit. Only those longer than `max_length` are cut.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        max_length: The longest sequence, in tokens.
        isolate_documents: Attention and positions restart at each document. Off, only at each block of `max_length`.
        stride: Tokens from one piece of a long document to the next. Below the default, `max_length`, they overlap.
        dedup: Train on only one copy of equal documents, or with `near` also of those that are nearly equal.
        normalize: Apply masked LM's normaliser to each line of a text.
        use_tokie: Tokenise with tokie where it gives the ids of `tokenizers`. Off, always use `tokenizers`.
    """

    batch_kind = "documents"

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        max_length: int = 1024,
        isolate_documents: bool = True,
        stride: int | None = None,
        dedup: Dedup = True,
        normalize: bool = False,
        use_tokie: bool = True,
        **kwargs: Unpack[TextOptions],
    ) -> None:
        super().__init__(train, max_length=max_length, dedup=dedup, **kwargs)
        self.isolate_documents = isolate_documents
        self.stride = stride
        self.normalize = normalize
        self._use_tokie = use_tokie
        self._packer = WholeDocuments(self.max_length, self.batch_tokens, stride, isolate_documents)

    def make_encoder(self, training: bool) -> Encoder:
        return DocumentEncoder(self.tokenizer, self._use_tokie, self.normalize)

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        """No document is too long, since it is cut into pieces."""
        length = len(record["input_ids"])
        return (length, length - 1) if length else Dropped("empty")

    def collate(self, records: list[Columns]) -> Batch:
        """The plan takes every token for a target, so `labels` from an override are counted here."""
        batch = super().collate(records)
        return batch | ({"num_targets": int((batch["labels"] != IGNORE).sum())} if "labels" in records[0] else {})

    def make_packer(self) -> Packer:
        return self._packer

    def records_of(self, unit: Unit) -> list[Columns]:
        return sequences_of(unit, self.isolate_documents)


class PretrainModule(TaskModule):
    """Next-token prediction for any transformers causal language model, alone or under a teacher.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        teacher: A Hub name or a folder: a frozen model with the same vocabulary, whose predictions are learnt too.
        teacher_kwargs: As `model_kwargs`, for the teacher. Default: `model_kwargs` without `revision`.
        distillation_weight: The share of the loss that is the KL from the teacher. The rest is cross-entropy.
        distillation_temperature: Softens both models' predictions for the KL, which is multiplied by its square.
    """

    batch_kinds = ("documents", "conversations")

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        teacher: str | Path | None = None,
        teacher_kwargs: dict[str, Any] | None = None,
        distillation_weight: float = 0.4,
        distillation_temperature: float = 1.0,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self._teaching = use_teacher(self, teacher, teacher_kwargs, distillation_weight, distillation_temperature)

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        sums = self.packed.loss_with_metrics(batch, accuracy="mean_token_accuracy", **self._teaching)
        if info_of(batch) is not None and step_of(batch) is None:
            _, positions, labels, _ = row_of(batch)
            predicted = labels[(labels != IGNORE) & (positions > 0)].numpy()
            bits = sums.get("nll_loss", sums["loss"]) / math.log(2)
            sums |= with_count("bits_per_byte", bits, int(self._bytes_of_tokens[predicted].sum()))
        return sums

    @cached_property
    def _bytes_of_tokens(self) -> Ints:
        return bytes_of_tokens(self.tokenizer)
