"""The frozen model that a policy is measured against."""

from collections.abc import Sequence

import torch
from lightning import Trainer
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.modeling.causal import CausalLM
from lightning_llm.modeling.origin import fingerprint
from lightning_llm.modeling.segments import Row


class Reference:
    """It is no `nn.Module`, which keeps it out of checkpoints, optimisers and DDP."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        model.requires_grad_(False).eval()
        self.fingerprint = fingerprint(list(model.parameters()))
        self._causal: CausalLM | None = None

    def log_probs(self, row: Row, shared: Sequence[int], trainer: Trainer | None) -> Tensor:
        """Of each label at its place in the row, in the policy's precision and on its device."""
        if self._causal is None or self.model.device != row[0].device:
            # Validation may come first, and weights that are moved in its inference mode could never train.
            with torch.inference_mode(False):
                if trainer is not None:
                    trainer.precision_plugin.convert_module(self.model)
                torch.nn.Module.to(self.model, row[0].device)
            self._causal = CausalLM(self.model, scoring=True)
        with torch.no_grad():
            return self._causal.log_probs(*row, shared).of_tokens
