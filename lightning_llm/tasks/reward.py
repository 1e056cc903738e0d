"""Training a reward model on pairs of answers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ModuleOptions
from lightning_llm.errors import UserError, require_not_negative
from lightning_llm.modeling.loading.heads import SequenceHead
from lightning_llm.modeling.transfer import send


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, margin: Tensor, centring: float) -> Tensor:
    """Loss of each pair, shape [pairs]. Only differences count in the first term, so the second sets the level."""
    return -logsigmoid(chosen - rejected - margin) + centring * (chosen + rejected).square()


class RewardModule(TaskModule):
    """Scores a conversation with one number, which it learns to make higher for the chosen answer of a pair.

    It takes the batches of `DPODataModule`, and runs with dropout off. A language model gets a new head.
    The default `learning_rate` is 1e-5, or 1e-4 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a reward model, or its LoRA adapter.
        margin: By how much a chosen answer should win. A record's own `margin` is added to it.
        center_rewards_coefficient: The weight of the squared sum of a pair's rewards, which keeps their mean near 0.
    """

    auto_class = AutoModelForSequenceClassification
    batch_kinds = ("pairs",)
    default_learning_rates = (1e-5, 1e-4)
    disable_dropout = True

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        margin: float = 0.0,
        center_rewards_coefficient: float = 0.0,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        require_not_negative(margin=margin, center_rewards_coefficient=center_rewards_coefficient)
        self._margin, self._centring = margin, center_rewards_coefficient

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if "shared" not in batch:
            raise UserError("RewardModule needs batches of pairs. Give it a DPODataModule.")
        chosen, rejected = self.packed.logits(batch).view(-1, 2).unbind(1)
        margins = send(torch.as_tensor(batch.get("margin", 0.0)) + self._margin, self.device)
        of_pairs = {
            "loss": bradley_terry_loss(chosen, rejected, margins, self._centring),
            "margin": chosen - rejected,
            "accuracy": (chosen > rejected).float(),
            "mean_reward": (chosen + rejected) / 2,
        }
        sums = {name: values.sum() for name, values in of_pairs.items()} | {"targets": len(chosen)}
        scores = {"loss": of_pairs["loss"], "margin": of_pairs["margin"], "chosen": chosen, "rejected": rejected}
        return ByRecord(sums, lambda: scores)

    def sequence_head(self) -> SequenceHead:
        """As a regression, its score passes through transformers' `pipeline` unchanged."""
        return {"labels": ["reward"], "problem_type": "regression"}

    def settings_for_data(self) -> dict[str, Any]:
        return {"reads_margins": True}
