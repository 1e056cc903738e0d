"""Pretraining a masked language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, PreTrainedModel

from lightning_llm.console import say
from lightning_llm.core.datamodule.chat import ChatDataModule
from lightning_llm.core.module.paths import probed_path
from lightning_llm.core.module.task import TaskModule
from lightning_llm.errors import UserError
from lightning_llm.modeling.packed.masked import MaskedLM
from lightning_llm.modeling.packed.segments import row_of, token_types_of
from lightning_llm.tasks.pretrain_data import PretrainDataModule


class MLMModule(TaskModule):
    """Masked-token prediction for any `AutoModelForMaskedLM`. Logs `loss` and `masked_accuracy`.

    Args:
        model: A Hub name, a folder or a model object to start from.
    """

    auto_class = AutoModelForMaskedLM
    _unfit_data = (PretrainDataModule, ChatDataModule)

    def __init__(self, model: str | Path | PreTrainedModel | None = None, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self._masked: MaskedLM | None = None

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        row = row_of(batch)
        if "labels" not in batch:
            raise UserError("A batch has no labels. Mask it first, such as with DataCollatorForLanguageModeling.")
        if self._masked is None:
            self._masked = probed_path(self, MaskedLM)
        total, targets, _, correct = self._masked.loss(*row, count_correct=True, token_type_ids=token_types_of(batch))
        assert correct is not None
        return {"loss": total, "masked_accuracy": correct, "targets": targets, "tokens": row[0].numel()}

    def on_fit_start(self) -> None:
        # A head that is tied to the embeddings counts once, with them.
        tables = sum(module.weight.numel() for module in self.model.modules() if isinstance(module, nn.Embedding))
        everything = sum(weight.numel() for weight in self.model.parameters())
        say(f"Parameters: {tables:,} in embeddings and {everything - tables:,} in layers, {everything:,} in all.")

    def _forget_paths(self) -> None:
        self._masked = None
