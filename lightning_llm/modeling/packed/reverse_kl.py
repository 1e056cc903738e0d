"""KL(student || teacher) at each position, over the whole vocabulary, in the fused head's pass."""

from typing import Any

import torch
from torch import Tensor

from lightning_llm.modeling.packed import chunked_loss
from lightning_llm.modeling.packed.chunked_loss import ChunkedLoss, Teaching


class ReverseKL(ChunkedLoss):
    """Its `run` gives minus the divergence, in place of the targets' log-probabilities.

    Rows that only one of the two heads has are padding, and get no share of either distribution.
    """

    def __init__(self, teaching: Teaching, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._teaching = teaching

    def _errors(self, rows: slice, log_probs: Tensor, targets: Tensor, picked: Tensor) -> Tensor | None:
        taught = self._teaching.log_probs(rows, log_probs.shape[1]).to(log_probs.dtype)
        own, padding = log_probs.split([taught.shape[1], log_probs.shape[1] - taught.shape[1]], 1)
        if padding.numel():
            own.sub_(own.logsumexp(1, keepdim=True))
            padding.zero_()
        terms = taught.neg_().add_(own).mul_(own.exp_())
        kl = terms.sum(1, keepdim=True)
        self.log_probs[rows] = -kl[:, 0]
        own.mul_(-kl).add_(terms)
        return log_probs if self.learns else None


def plain_reverse_kl(logits: Tensor, teaching: Teaching) -> Tensor:
    """The same divergence for a model whose own head has made its `logits` [N, vocabulary]."""
    parts = [logits.sum(1)[:0]]
    for rows in chunked_loss.chunks(logits):
        taught = teaching.log_probs(rows, logits.shape[1])
        own = (logits[rows, : taught.shape[1]].clamp_min(-1e9) / teaching.temperature).log_softmax(1)
        parts.append((own.exp() * (own - taught)).sum(1))
    return torch.cat(parts)
