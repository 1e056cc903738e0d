"""Next-token prediction, alone or under a teacher."""

import math
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lightning_llm.core.module.causal import Sums
from lightning_llm.core.module.reference import ReferenceModule
from lightning_llm.data.secrets import without_secrets
from lightning_llm.errors import UserError, require_share
from lightning_llm.modeling.loading.configs import require_known_kwargs
from lightning_llm.modeling.packed.chunked_loss import Teaching
from lightning_llm.modeling.packed.segments import Row, row_of


class NextTokenModule(ReferenceModule):
    """Cross-entropy on the labelled tokens. With a `teacher` it is blended with the forward KL from that model.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        teacher: A Hub name or a folder: a frozen model with the same vocabulary, whose predictions are learnt too.
        teacher_kwargs: As `model_kwargs`, for the teacher. Default: `model_kwargs` without `revision`.
        distillation_weight: The share of the loss that is the KL from the teacher. The rest is cross-entropy.
        distillation_temperature: Softens both models' predictions for the KL, which is multiplied by its square.
    """

    _reference_option = "teacher"
    _reference_title = "the teacher"

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        teacher: str | Path | None = None,
        teacher_kwargs: dict[str, Any] | None = None,
        distillation_weight: float = 0.4,
        distillation_temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(teacher, str | Path | None):
            raise UserError(f"teacher is a {type(teacher).__name__}. Save it with its tokenizer, and give the folder.")
        require_share(distillation_weight=distillation_weight)
        if not 0 < distillation_temperature < math.inf:
            raise UserError(f"distillation_temperature is {distillation_temperature}, but it must be above zero.")
        require_known_kwargs("teacher_kwargs", teacher_kwargs)
        super().__init__(model, **kwargs)
        if teacher_kwargs:
            self.hparams["teacher_kwargs"] = self._hparams_initial["teacher_kwargs"] = without_secrets(teacher_kwargs)
        if teacher is not None:
            self._use_reference(teacher, teacher_kwargs)
        self._distillation = distillation_weight, distillation_temperature

    def _next_token_sums(self, batch: Any, *, accuracy: bool) -> Sums:
        row = row_of(batch)
        if self._needs_reference:
            return self._distillation_sums(row, accuracy)
        result = self._fast_path().loss(*row, count_correct=accuracy)
        sums: Sums = {"loss": result.total, "targets": result.targets, "tokens": row[0].numel()}
        if result.correct is not None:
            sums["mean_token_accuracy"] = result.correct
        return self._with_balancing(sums, result.aux)

    def _distillation_sums(self, row: Row, accuracy: bool) -> Sums:
        student = self._fast_path()
        # The teacher goes first, so that its buffers never add to the student's activations.
        teaching = Teaching(self._built_reference().predictions(row, self), *self._distillation)
        (total, nll, kl, correct), targets, aux = student.distil(row, teaching, accuracy)
        sums: Sums = {"loss": total, "nll_loss": nll, "kl": kl, "targets": targets, "tokens": row[0].numel()}
        if correct is not None:
            sums["mean_token_accuracy"] = correct
        return self._with_balancing(sums, aux)

    def _require_vocabulary(self, name: str, theirs: dict[str, int], ours: dict[str, int]) -> None:
        """A teacher has nothing to say about a token that it never met, so it must know them all."""
        if different := theirs.items() ^ ours.items():
            token, _ = min(different, key=lambda item: (item[1], item[0]))
            here, there = (vocabulary.get(token, "missing") for vocabulary in (ours, theirs))
            raise UserError(
                f'teacher "{name}" has another vocabulary than the data\'s tokenizer: {len(theirs):,} tokens against '
                f"{len(ours):,}, and {token!r} is {there} in the teacher's and {here} in the data's. "
                "Choose a teacher of the same family, or train a new student with the teacher's tokenizer."
            )
