"""What a pass over a packed row gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_llm.errors import require_choice
from lightning_llm.modeling.transfer import send

Pooling = Literal["last", "first", "mean"]


class Loss(NamedTuple):
    """One micro-batch: its summed loss, its number of targets, the unscaled balancing loss, and argmax hits.

    Under a teacher, `nll` and `kl` are the two parts of the loss.
    """

    total: Tensor
    targets: int
    aux: Tensor | None
    correct: Tensor | None = None
    nll: Tensor | None = None
    kl: Tensor | None = None
    terms: Tensor | None = None
    """Each label's part of `total`, without a gradient."""
    places: Tensor | None = None
    """Where in the row those labels lie, on the host."""

    def of_parts(self, lengths: Sequence[int]) -> dict[str, Tensor]:
        """The `loss` and the `targets` of each of the stretches that make up the row."""
        assert self.terms is not None
        assert self.places is not None
        owners = torch.searchsorted(torch.tensor(lengths).cumsum(0), self.places, right=True)
        losses = self.terms.new_zeros(len(lengths)).index_add_(0, send(owners, self.terms.device), self.terms)
        return {"loss": losses, "targets": owners.bincount(minlength=len(lengths))}


class Pass(NamedTuple):
    """One forward pass at the `places` that predict a label: hidden states for the fused head, or else logits.

    Only the places are on the host.
    """

    states: Tensor
    targets: Tensor
    places: Tensor
    aux: Tensor | None

    def in_order(self) -> "Pass":
        """Sorted by place, since padded batches come by length and sequences with images come first."""
        if (self.places.diff() > 0).all():
            return self
        places, order = self.places.sort()
        order = send(order, self.states.device)
        return Pass(self.states.index_select(0, order), self.targets.index_select(0, order), places, self.aux)


def joined(parts: Sequence[tuple[Pass, float]]) -> Pass:
    """Passes over parts of a row, each with its share of the row's tokens, as one."""
    states, targets, places = map(torch.cat, zip(*(part[:3] for part, _ in parts), strict=True))
    balancing = [part.aux * share for part, share in parts if part.aux is not None]
    return Pass(states, targets, places, torch.stack(balancing).sum() if balancing else None)


@dataclass(frozen=True)
class LogProbs:
    """The log-probabilities of a row's labels. `places`, on the host, are those of the labels in the row."""

    of_labels: Tensor
    places: Tensor
    lengths: Sequence[int]
    aux: Tensor | None
    kl: Tensor | None = None
    """Under a teacher: KL(model || teacher) where each label is predicted."""

    @cached_property
    def of_tokens(self) -> Tensor:
        """One value for each token of the row, shape [T]: 0 where the token has no label."""
        places = send(self.places, self.of_labels.device)
        return self.of_labels.new_zeros(sum(self.lengths)).index_copy(0, places, self.of_labels)

    @cached_property
    def of_sequences(self) -> Tensor:
        """The sum over each sequence's labels, shape [sequences]."""
        return torch.stack([part.sum() for part in self.of_tokens.split(list(self.lengths))])

    @cached_property
    def counts(self) -> Tensor:
        """Each sequence's number of labels, shape [sequences]."""
        edges = torch.searchsorted(self.places, torch.tensor([0, *self.lengths]).cumsum(0))
        return send(edges.diff(), self.of_labels.device)


@dataclass(frozen=True)
class HiddenStates:
    """The last layer's states of a row. `of_tokens` has shape [T, width]."""

    of_tokens: Tensor
    lengths: Sequence[int]
    aux: Tensor | None

    def pooled(self, pooling: Pooling = "last") -> Tensor:
        """One state for each sequence, shape [sequences, width]: its `last` token's, its `first`, or their `mean`."""
        require_choice(Pooling, pooling=pooling)
        if pooling == "mean":
            return torch.stack([part.mean(0) for part in self.of_tokens.split(list(self.lengths))])
        edges = torch.tensor([0, *self.lengths]).cumsum(0)
        places = edges[1:] - 1 if pooling == "last" else edges[:-1]
        return self.of_tokens.index_select(0, send(places, self.of_tokens.device))
