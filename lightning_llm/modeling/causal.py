"""The fast path of a causal language model."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from lightning_llm.modeling.head import fused_log_probs
from lightning_llm.modeling.packed import PackedModel


class LogProbs(NamedTuple):
    """Each label's log-probability at the label's own place in the row [T], else 0; and the unscaled balancing loss."""

    of_tokens: Tensor
    aux: Tensor | None


class CausalLM(PackedModel):
    """Each position predicts the next label of its own sequence."""

    causal = True

    @property
    def default_aux_coef(self) -> float:
        return _aux_coefficient(self.model) if self.route.balanced else 0.0

    def log_probs(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        lengths: Sequence[int],
        shared: Sequence[int] = (),
    ) -> LogProbs:
        """The same row, token by token. `shared` counts each sequence's leading tokens that need no computing.

        They equal those of the last sequence before it that shares none, and none of them predicts a label.
        """
        shared = shared if self.route.shares_prompts else ()
        states, targets, places, aux = self._pass(input_ids, position_ids, labels, lengths, shared)
        if self.route.transform is None:
            values = -functional.cross_entropy(states.float(), targets, reduction="none")
        else:
            values = fused_log_probs(states, self.model.get_output_embeddings(), targets, self.route.transform)
        return LogProbs(values.new_zeros(input_ids.shape[1]).index_copy(0, places + 1, values), aux)


def _aux_coefficient(model: PreTrainedModel) -> float:
    config = model.config.get_text_config()
    for owner, name in ((config, "router_aux_loss_coef"), (config, "aux_loss_coef"), (model, "router_aux_loss_coef")):
        if (coefficient := getattr(owner, name, None)) is not None:
            return float(coefficient)
    return float(getattr(getattr(config, "ffn_config", None), "moe_loss_weight", 0.0))
