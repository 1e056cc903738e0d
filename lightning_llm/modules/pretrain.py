"""Pretraining a causal language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.console import say
from lightning_llm.errors import require_positive
from lightning_llm.modeling.causal import CausalLM, pack_padded
from lightning_llm.modeling.generation import complete
from lightning_llm.modules.base import TaskModule


class PretrainModule(TaskModule):
    """Next-token prediction for any transformers causal language model.

    Args:
        model: A Hub name, a folder or a model object to start from.
        aux_loss_coef: The weight of a mixture-of-experts model's balancing loss. Default: the model's own.
        sample_prompts: Texts for the model to continue at each validation, into `samples.jsonl`.
        sample_max_new_tokens: The length of a sample.
        sample_temperature: The temperature of a sample. 0 is greedy.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        aux_loss_coef: float | None = None,
        sample_prompts: list[str] | None = None,
        sample_max_new_tokens: int = 64,
        sample_temperature: float = 0.7,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        require_positive(sample_max_new_tokens=sample_max_new_tokens)
        self._aux_loss_coef = aux_loss_coef
        self._sample_prompts = sample_prompts or []
        self._sampling: dict[str, Any] = {"max_new_tokens": sample_max_new_tokens, "temperature": sample_temperature}
        self._causal: CausalLM | None = None

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        causal = self._fast_path()
        row = pack_padded(*(batch.get(key) for key in ("input_ids", "attention_mask", "labels", "position_ids")))
        result = causal.loss(*row)
        sums = {"loss": result.total, "targets": result.targets, "tokens": row[0].numel()}
        # The balancing loss depends on how the tokens fall into batches, so validation leaves it out.
        if result.aux is not None and self.training:
            coefficient = causal.default_aux_coef if self._aux_loss_coef is None else self._aux_loss_coef
            sums["aux_loss"] = result.aux * result.targets
            sums["loss"] = result.total + coefficient * sums["aux_loss"]
        return sums

    def samples(self) -> list[dict[str, Any]]:
        return [
            {"prompt": prompt, "completion": complete(self.model, self.tokenizer, prompt, **self._sampling)}
            for prompt in self._sample_prompts
        ]

    def configure_model(self) -> None:
        super().configure_model()
        self._causal = None

    def _fast_path(self) -> CausalLM:
        """Probed at the first batch, when the model is on its device and has its final weights."""
        if self._causal is None:
            with torch.autocast(self.device.type, enabled=False):
                self._causal = CausalLM(self.model, self._torch_compile)
            if self._causal.fallback:
                say(self._causal.fallback)
        return self._causal
