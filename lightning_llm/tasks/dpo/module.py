"""Training on preferences."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ModuleOptions
from lightning_llm.data.dataset import IGNORE
from lightning_llm.errors import UserError
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.tasks.dpo.loss import LossType, PreferenceLoss
from lightning_llm.tasks.dpo.reference_scores import ReferenceScores


class DPOModule(TaskModule):
    """Raises the likelihood of chosen answers over rejected ones, with dropout off. Each pair counts once.

    The default `learning_rate` is 1e-6, or 1e-5 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        ref_model: A Hub name or a folder. Default: `model` as it is before training.
        loss_type: `sigmoid`, `hinge`, `ipo` (on per-token means, as in TRL), `ipo_sum` (on sums), or without a
            reference `simpo` or `orpo`.
        beta: How strongly the policy is held to the reference. For `simpo` the scale of a reward, usually 2 or more;
            for `orpo` the weight of the odds ratio.
        label_smoothing: The share of preferences that are taken to be wrong. For `sigmoid` and `simpo`.
        nll_loss_coef: The weight of the chosen answer's per-token NLL. It adds to the 1 that `orpo` has.
        simpo_gamma: The margin of reward that `simpo` aims for.
    """

    batch_kinds = ("pairs",)
    default_learning_rates = (1e-6, 1e-5)
    learns_to_chat = True
    disable_dropout = True

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        ref_model: str | Path | None = None,
        loss_type: LossType = "sigmoid",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        nll_loss_coef: float = 0.0,
        simpo_gamma: float = 0.5,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self._loss = PreferenceLoss(loss_type, beta, label_smoothing, nll_loss_coef, simpo_gamma)
        if self._loss.needs_reference:
            self.use_reference(ref_model)
        elif ref_model is not None:
            raise UserError(f"ref_model is set, but {loss_type} uses no reference. Set it to null.")
        self._scores = ReferenceScores(self.reference)

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if "shared" not in batch:
            raise UserError("DPOModule needs batches of pairs. Give it a DPODataModule.")
        # The reference goes first, so that its buffers never add to the policy's activations.
        reference = self._scores.of(batch, self.device) if self._loss.needs_reference else None
        policy = self.packed.log_probs(batch, slopes=self._slopes(batch))
        of_pairs = self._loss(policy.of_sequences.view(-1, 2), reference, policy.counts.view(-1, 2))
        sums = {name: values.sum() for name, values in of_pairs.items()} | {"targets": len(batch["shared"]) // 2}
        return ByRecord(sums, lambda: {"loss": of_pairs["loss"], "margin": of_pairs["rewards/margins"]} | of_pairs)

    def _slopes(self, batch: Any) -> Tensor | None:
        """A pair that has its micro-batch to itself, as a long one does, needs only one pass of the head."""
        _, _, labels, lengths = row_of(batch)
        if len(lengths) != 2:
            return None
        return self._loss.slopes(*(int((side[1:] != IGNORE).sum()) for side in labels[0].split(list(lengths))))

    def on_train_epoch_end(self) -> None:
        self._scores.share(self.trainer.world_size)

    def on_validation_epoch_end(self) -> None:
        self._scores.read()
        super().on_validation_epoch_end()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The reference may be drawn again, as the checkpoint's run drew it."""
        self._scores = ReferenceScores(self.reference)
        super().on_load_checkpoint(checkpoint)
