"""The fast path of a causal language model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from lightning_llm.modeling.packed.chunked_loss import Teaching, chunks
from lightning_llm.modeling.packed.head import Distilled, as_linear, chunked_logits, fused_distillation, fused_log_probs
from lightning_llm.modeling.packed.model import PackedModel
from lightning_llm.modeling.packed.segments import Row
from lightning_llm.modeling.transfer import send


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
        temperature: float = 1.0,
        slopes: Tensor | None = None,
    ) -> LogProbs:
        """The same row, token by token. `shared` counts each sequence's leading tokens that need no computing.

        They equal those of the last sequence before it that shares none, and none of them predicts a label.
        `slopes` [T], on the host, are as for `fused_log_probs`.
        """
        shared = shared if self.route.shares_prompts else ()
        states, targets, places, aux = self._pass(input_ids, position_ids, labels, lengths, shared)
        if self.route.transform is None:
            values = -functional.cross_entropy(states.float() / temperature, targets, reduction="none")
        else:
            head = as_linear(self.model.get_output_embeddings())
            known = None if slopes is None else send(slopes[places + 1], states.device)
            values = fused_log_probs(states, head, targets, self.route.transform.at(temperature), slopes=known)
        of_tokens = values.new_zeros(input_ids.shape[1]).index_copy(0, send(places + 1, values.device), values)
        return LogProbs(of_tokens, aux)

    @torch.no_grad()
    def predictions(self, row: Row, chunk: int | None = None) -> Callable[[slice], Tensor]:
        """A function that gives the logits for a chunk of the row's labels, counted in their order."""
        states, _, _ = self._in_order(row)
        if self.route.transform is None:
            # A token that a model forbids would turn the divergence into 0 times infinity.
            return lambda rows: states[rows].float().clamp_min(-1e9)
        return chunked_logits(states, as_linear(self.model.get_output_embeddings()), self.route.transform, chunk)

    def distil(self, row: Row, teaching: Teaching, count_correct: bool = False) -> tuple[Distilled, int, Tensor | None]:
        """The loss under a teacher's `predictions`, its number of targets, and the unscaled balancing loss."""
        states, targets, aux = self._in_order(row)
        if self.route.transform is None:
            return _distil_logits(states.float(), targets, teaching, count_correct), len(targets), aux
        head = as_linear(self.model.get_output_embeddings())
        result = fused_distillation(states, head, targets, self.route.transform, teaching, count_correct)
        return result, len(targets), aux

    def _in_order(self, row: Row) -> tuple[Tensor, Tensor, Tensor | None]:
        """Padded batches come by length, and two models need not take the same route."""
        states, targets, places, aux = self._pass(*row)
        if self.route.packed:
            return states, targets, aux
        order = send(places.argsort(), states.device)
        return states[order], targets[order], aux


def _distil_logits(logits: Tensor, targets: Tensor, teaching: Teaching, count_correct: bool) -> Distilled:
    """For a student whose own head has made its logits."""
    nll = functional.cross_entropy(logits, targets, reduction="sum")
    tempered, kl = (logits / teaching.temperature).log_softmax(1), logits.new_zeros(())
    for rows in chunks(logits):
        taught = teaching.log_probs(rows, logits.shape[1])
        kl = kl + functional.kl_div(tempered[rows, : taught.shape[1]], taught, reduction="sum", log_target=True)
    correct = (logits.argmax(1) == targets).sum() if count_correct else None
    return Distilled(teaching.blend(nll, kl), nll.detach(), kl.detach(), correct)


def _aux_coefficient(model: PreTrainedModel) -> float:
    config = model.config.get_text_config()
    for owner, name in ((config, "router_aux_loss_coef"), (config, "aux_loss_coef"), (model, "router_aux_loss_coef")):
        if (coefficient := getattr(owner, name, None)) is not None:
            return float(coefficient)
    return float(getattr(getattr(config, "ffn_config", None), "moe_loss_weight", 0.0))
