"""Fine-tuning an encoder or a decoder to give a text one label, several, or a number."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.module.class_metrics import f1_sums, pearson_sums, split_class_metrics
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import Inputs, TextOptions
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import UNHASHED, Columns, Dropped, Encoder
from lightning_llm.data.options import Dedup
from lightning_llm.errors import UserError, require_choice
from lightning_llm.modeling.loading.heads import SequenceHead, head_of, saved_head
from lightning_llm.modeling.transfer import send
from lightning_llm.text.labelled import LabelledEncoder, label_of, labels_in
from lightning_llm.text.labels import MULTI, SINGLE, Labels, ProblemType, find_labels, name_of


class ClassificationDataModule(TaskDataModule):
    """Texts, or pairs of texts, with their labels. A batch's `label` is an array [records, labels], NaN for none.

    Args:
        train: A file, folder, glob, URL, `Source`, `Dataset` or `DataFrame`, or a list of them or of records.
        labels: The names of the labels in their order, which records may give by number. Default: those in `train`.
        problem_type: `single_label_classification`, `multi_label_classification` or `regression`. Default: several
            labels if a record has a list of them, a regression if they are numbers and one is not whole, else one.
        max_length: The longest record, in tokens. The end of a longer one is cut off.
        dedup: Train on only one copy of equal texts, or with `near` also of those that are nearly equal.
    """

    batch_kind = "labelled"

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        labels: list[str | int] | None = None,
        problem_type: ProblemType | None = None,
        max_length: int = 512,
        dedup: Dedup = False,
        **kwargs: Unpack[TextOptions],
    ) -> None:
        super().__init__(train, max_length=max_length, dedup=dedup, **kwargs)
        require_choice(ProblemType, problem_type=problem_type or SINGLE)
        # A `Dataset` holds numbers, and keeps their names apart.
        labels = labels or getattr((getattr(train, "features", None) or {}).get("label"), "names", None)
        self.labels, self.problem_type = list(map(name_of, labels)) if labels else None, problem_type
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise UserError(f"labels names one of them twice: {', '.join(self.labels)}.")
        self._of_model: Labels | None = None

    @property
    def head(self) -> SequenceHead:
        return {"labels": list(self._label_set.names), "problem_type": self._label_set.problem_type}

    def meet(self, model: ModelInfo) -> None:
        super().meet(model)
        if (own := (head := model.settings.get("head")) and Labels.of(head)) != self._of_model:
            self._of_model = own
            self.forget()

    def make_encoder(self, training: bool) -> Encoder:
        """Training's must work before the labels are known, since they are found in what it gives."""
        given = Labels(tuple(self.labels), self.problem_type or MULTI) if self.labels else None
        return LabelledEncoder(self.tokenizer, self.max_length, given if training else self._label_set, not training)

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        measured = super().measure(record)
        return measured if isinstance(measured, Dropped) else (measured[0], int(label_of(record) is not None))

    def collate(self, records: list[Columns]) -> Batch:
        batch = super().collate([{name: each[name] for name in each if name != UNHASHED} for each in records])
        labels, nothing = self._label_set, np.full(len(self._label_set.names), np.nan, np.float32)
        targets = [nothing if label is None else labels.target(label) for label in map(label_of, records)]
        return batch | {"token_type_ids": batch["token_type_ids"].long()[None], "label": np.stack(targets)}

    def preview_of(self, batch: Batch) -> list[Sample]:
        texts = ("".join(text for text, _ in sample) for sample in super().preview_of(batch))
        said = map(self._label_set.said, batch["label"])
        return [[(f"{text} ", False), (str(label), True)] for text, label in zip(texts, said, strict=True)]

    @cached_property
    def _label_set(self) -> Labels:
        if self.labels and self.problem_type:
            return Labels(tuple(self.labels), self.problem_type)
        if "train" in self.data_pipeline.splits:
            found = labels_in(self.data_pipeline.stream().corpus)
            return find_labels(found, self.labels, self.problem_type, self._of_model)
        if self._of_model is None:
            raise UserError(
                "The model has no labels, and there is no train to find any in. Set labels and problem_type."
            )
        return self._of_model


def classification_loss(logits: Tensor, targets: Tensor, problem_type: ProblemType) -> Tensor:
    """Loss of each record, shape [records], from its logits and its targets [records, labels]."""
    if problem_type == SINGLE:
        return -(logits.log_softmax(1) * targets).sum(1)
    if problem_type == MULTI:
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return (logits - targets).square().mean(1)


class ClassificationModule(TaskModule):
    """Any `AutoModelForSequenceClassification`. A model without a head for the data's labels gets a new one.

    Logs `loss` and `accuracy`, and in an evaluation `macro_f1`, or for a regression `pearson`.
    The default `learning_rate` is 5e-5, or 3e-4 with `lora`.
    """

    auto_class = AutoModelForSequenceClassification
    batch_kinds = ("labelled",)
    default_learning_rates = (5e-5, 3e-4)

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if "label" not in batch or self.data_info.head is None:
            raise UserError("ClassificationModule needs batches of labelled texts. Give it a ClassificationDataModule.")
        labels, logits, counts = (
            Labels.of(self.data_info.head),
            self.packed.logits(batch),
            ~np.isnan(batch["label"][:, 0]),
        )
        targets, known = (send(torch.tensor(each), self.device) for each in (np.nan_to_num(batch["label"]), counts))
        losses = classification_loss(logits, targets, kind := labels.problem_type) * known
        sums: Sums = {"loss": losses.sum(), "targets": int(counts.sum())}
        if kind == "regression":
            sums |= {} if self.training else pearson_sums(logits * known[:, None], targets)
        else:
            places = torch.arange(logits.shape[1], device=self.device)
            predicted = (logits > 0 if kind == MULTI else places == logits.argmax(1, keepdim=True)) & known[:, None]
            sums["accuracy"] = ((predicted == (targets > 0)).all(1) & known).sum()
            sums |= {} if self.training else f1_sums(predicted, targets > 0)
        scores: dict[str, Any] = {"loss": losses, "targets": counts.astype(int).tolist()}
        return ByRecord(sums, lambda: scores | (_predictions(labels, logits, batch) if self.trainer.predicting else {}))

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        if not totals["targets"] and prefix in ("val", "test"):
            raise UserError(f"No record of {prefix} has a label. Name its field in columns, or use predict.")
        totals, scores = split_class_metrics(totals)
        return super().compute_metrics(totals, prefix) | {f"{prefix}/{name}": score for name, score in scores.items()}

    def sequence_head(self) -> SequenceHead | None:
        return cast(SequenceHead | None, self.data_info.head)

    def settings_for_data(self) -> dict[str, Any]:
        if (model := self.built_model()) is not None:
            return {"head": head_of(model)}
        return {"head": (name := self.base_model_name()) and saved_head(name, self.hparams["model_kwargs"] or {})}


def _predictions(labels: Labels, logits: Tensor, batch: Batch) -> dict[str, Any]:
    """For each record its own `label`, the `prediction`, and the `scores` that transformers' `pipeline` gives."""
    chances = {SINGLE: logits.softmax(1), MULTI: logits.sigmoid()}.get(labels.problem_type, logits).tolist()
    return {
        "label": [None if np.isnan(target[0]) else labels.said(target) for target in batch["label"]],
        "prediction": list(map(labels.said, chances)),
        "scores": [dict(zip(labels.names, own, strict=True)) for own in chances],
    }
