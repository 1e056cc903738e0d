"""Kahneman-Tversky optimisation: training on answers that are marked good or bad."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.chat import SIDE_COLUMNS, SIDES, ChatDataModule, expand_sides, shared_length
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record, with_count
from lightning_llm.core.module.passes import sums_in_parts
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ModuleOptions
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder
from lightning_llm.errors import UserError, require_choice, require_not_negative, require_positive
from lightning_llm.modeling.transfer import send
from lightning_llm.text.chat.feedback import FeedbackEncoder
from lightning_llm.text.packed import join_arrays, pack_row

LossType = Literal["kto", "apo_zero_unpaired"]
Answer = tuple[NDArray[Any], NDArray[Any]]
"""The ids and the labels of an answer with its prompt."""


class KTODataModule(ChatDataModule):
    """Conversations whose last answer is marked good or bad, or pairs, which give one answer of each kind.

    `encode` gives the arrays of `DPODataModule`, with one side empty for a single answer. A batch says which sequences
    are `good`, and its `mismatched` row has each record's prompt before the answers of the record before it.
    """

    batch_kind = "feedback"

    def make_encoder(self, training: bool) -> Encoder:
        return FeedbackEncoder(self.tokenizer, self.chat_options())

    def expand(self, stored: Columns) -> Columns:
        return expand_sides(stored)

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        lengths = [len(ids) for ids, _ in _answers(record)]
        if not 0 < max(lengths, default=0) <= self.max_length:
            return Dropped("too long", f"{max(lengths):,} tokens") if lengths else Dropped("no answer")
        return sum(lengths) - shared_length(record), len(lengths)

    def collate(self, records: list[Columns]) -> Batch:
        own = list(map(_answers, records))
        swapped = [[self._after(mine[0], other) for other in own[place - 1]] for place, mine in enumerate(own)]
        good = [side == "chosen" for record in records for side in SIDES if len(record[f"{side}_input_ids"])]
        notes = {"good": good, "sequence_counts": list(map(len, own)), "mismatched": _row(swapped)}
        return join_arrays(records, besides=SIDE_COLUMNS) | _row(own) | notes

    def preview_of(self, batch: Batch) -> list[Sample]:
        marks = ("Good: " if is_good else "Bad: " for is_good in batch["good"])
        return [[(mark, False), *sample] for mark, sample in zip(marks, super().preview_of(batch), strict=True)]

    def _after(self, prompt: Answer, answer: Answer) -> Answer:
        """The prompt of one with the answer of another."""
        stop, start = (int((labels != IGNORE).argmax()) for _, labels in (prompt, answer))
        ids, labels = (np.concatenate([first[:stop], last[start:]]) for first, last in zip(prompt, answer, strict=True))
        return ids[: self.max_length], labels[: self.max_length]


def _answers(record: Columns) -> list[Answer]:
    sides = ((record[f"{side}_input_ids"], record[f"{side}_labels"]) for side in SIDES)
    return [(ids, labels) for ids, labels in sides if len(ids)]


def _row(groups: list[list[Answer]]) -> Batch:
    """Where a group has two answers, they share their prompt."""
    pairs = [dict(zip(SIDE_COLUMNS, (*group[0], *group[-1]), strict=True)) for group in groups]
    shared = [
        size for pair, group in zip(pairs, groups, strict=True) for size in (0, shared_length(pair))[: len(group)]
    ]
    ids, labels = zip(*(answer for group in groups for answer in group), strict=True)
    return pack_row(ids, labels) | {"shared": shared}


def kto_loss(log_ratios: Tensor, good: Tensor, kl: Tensor | float, beta: float) -> Tensor:
    """Loss of each answer, shape [answers]. A good one should gain more than `kl` on the reference, a bad one less."""
    return 1 - torch.sigmoid(beta * torch.where(good, log_ratios - kl, kl - log_ratios))


class KTOModule(TaskModule):
    """Raises the likelihood of good answers and lowers that of bad ones, with dropout off. Each answer counts once.

    The default `learning_rate` is 1e-6, or 1e-5 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        ref_model: A Hub name or a folder. Default: `model` as it is before training.
        loss_type: `kto`, or `apo_zero_unpaired`, which is the same without the KL estimate.
        beta: How strongly the policy is held to the reference.
        desirable_weight: The weight of a good answer. Raise it where good answers are the rarer kind.
        undesirable_weight: The weight of a bad answer.
    """

    batch_kinds = ("feedback",)
    default_learning_rates = (1e-6, 1e-5)
    learns_to_chat = True

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        ref_model: str | Path | None = None,
        loss_type: LossType = "kto",
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        require_choice(LossType, loss_type=loss_type)
        require_positive(beta=beta)
        require_not_negative(desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        self.use_reference(ref_model)
        self._beta, self._weights, self._has_kl = beta, (desirable_weight, undesirable_weight), loss_type == "kto"

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if "good" not in batch:
            raise UserError("KTOModule needs batches of marked answers. Give it a KTODataModule.")
        if "kl" not in batch:
            # Should memory run out, the batch's parts keep the estimate of the whole.
            batch["kl"] = self._estimate_kl(batch)
            del batch["mismatched"]
        reference = self.reference.log_probs(batch).of_sequences
        log_ratios = self.packed.log_probs(batch).of_sequences - reference
        good, count, goods = send(torch.tensor(batch["good"]), self.device), len(log_ratios), sum(batch["good"])
        losses = kto_loss(log_ratios, good, batch["kl"], self._beta) * torch.where(good, *self._weights)
        rewards = self._beta * log_ratios.detach()
        sums: Sums = {"loss": losses.sum(), "kl": batch["kl"] * count, "targets": count}
        sums |= with_count("rewards/chosen", (rewards * good).sum(), goods)
        sums |= with_count("rewards/rejected", (rewards * ~good).sum(), count - goods)
        return ByRecord(sums, lambda: _of_records(losses, rewards.where(good, -rewards), batch["sequence_counts"]))

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        metrics = super().compute_metrics(totals, prefix)
        margin = metrics[f"{prefix}/rewards/chosen"] - metrics[f"{prefix}/rewards/rejected"]
        return metrics | {f"{prefix}/rewards/margins": margin}

    def _estimate_kl(self, batch: Any) -> Tensor | float:
        """Over one micro-batch of the plan, which is the same on any hardware. A record alone has no mismatch."""
        if not self._has_kl or self.trainer.predicting:
            return 0.0

        @torch.no_grad()
        def gap(row: Batch) -> Sums:
            return {"gap": (self.packed.log_probs(row).of_labels - self.reference.log_probs(row).of_labels).sum()}

        total = sum(part["gap"] for part in sums_in_parts(self, batch["mismatched"], gap, self.split_batch))
        return (torch.as_tensor(total) / len(batch["good"])).clamp_min(0) * (len(batch["sequence_counts"]) > 1)


def _of_records(losses: Tensor, margins: Tensor, counts: list[int]) -> dict[str, Any]:
    loss, margin = (torch.stack([part.sum() for part in values.split(counts)]) for values in (losses, margins))
    return {"loss": loss, "targets": counts, "margin": margin}
