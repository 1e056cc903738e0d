"""The fast path of a causal language model."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_llm.modeling.packed.head import as_linear, chunked_logits
from lightning_llm.modeling.packed.model import PackedModel
from lightning_llm.modeling.packed.segments import Row


class CausalLM(PackedModel):
    """Each position predicts the next label of its own sequence."""

    causal = True

    @torch.no_grad()
    def predictions(self, row: Row, chunk: int | None = None) -> Callable[[slice], Tensor]:
        """A function that gives the logits for a chunk of the row's labels, counted in their order."""
        states = self._pass(*row).in_order().states
        if self.route.transform is None:
            # A token that a model forbids would turn the divergence into 0 times infinity.
            return lambda rows: states[rows].float().clamp_min(-1e9)
        return chunked_logits(states, as_linear(self.model.get_output_embeddings()), self.route.transform, chunk)
