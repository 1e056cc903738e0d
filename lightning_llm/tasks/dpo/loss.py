"""Losses of a pair of answers. Log-probabilities are [pairs, 2], summed over each answer, with the chosen one first."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_llm.errors import UserError, require_choice, require_not_negative, require_positive

LossType = Literal["sigmoid", "hinge", "ipo", "ipo_sum", "simpo", "orpo"]


@dataclass(frozen=True)
class PreferenceLoss:
    loss_type: LossType = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    nll_loss_coef: float = 0.0
    simpo_gamma: float = 0.5

    def __post_init__(self) -> None:
        require_choice(LossType, loss_type=self.loss_type)
        require_positive(beta=self.beta)
        if not 0 <= self.label_smoothing < 0.5:
            raise UserError(f"label_smoothing is {self.label_smoothing}, but it must be at least 0 and below 0.5.")
        if self.label_smoothing and self.loss_type not in ("sigmoid", "simpo"):
            raise UserError(f"label_smoothing applies to sigmoid and simpo, but loss_type is {self.loss_type}.")
        require_not_negative(nll_loss_coef=self.nll_loss_coef)

    @property
    def needs_reference(self) -> bool:
        return self.loss_type not in ("simpo", "orpo")

    def slopes(self, chosen: int, rejected: int) -> Tensor | None:
        """For one pair with so many labels: what the gradient at its labels is a multiple of, if that is known."""
        if self.nll_loss_coef or self.loss_type == "orpo" or not (chosen and rejected):
            return None
        lengths = torch.tensor([chosen, rejected])
        of_sides = torch.tensor([1.0, -1.0]) / (lengths if self.loss_type in ("ipo", "simpo") else 1)
        return of_sides.repeat_interleave(lengths)

    def __call__(self, policy: Tensor, reference: Tensor | None, lengths: Tensor) -> dict[str, Tensor]:
        """The loss of each pair and its metrics, all of shape [pairs]. `lengths` counts each answer's tokens."""
        lengths = lengths.clamp_min(1)
        scores = policy / lengths if reference is None else policy - reference
        nll = -policy[:, 0] / lengths[:, 0]
        nll_weight = self.nll_loss_coef + (self.loss_type == "orpo")
        chosen, rejected = (self.beta * scores.detach()).unbind(1)
        return {
            "loss": self._preference(scores, lengths) + nll_weight * nll,
            "nll_loss": nll,
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": (chosen > rejected).float(),
            "logps/chosen": policy[:, 0],
            "logps/rejected": policy[:, 1],
        }

    def _preference(self, scores: Tensor, lengths: Tensor) -> Tensor:
        match self.loss_type:
            case "sigmoid":
                return sigmoid_loss(self.beta * _margin(scores), self.label_smoothing)
            case "simpo":
                return sigmoid_loss(self.beta * _margin(scores) - self.simpo_gamma, self.label_smoothing)
            case "hinge":
                return torch.relu(1 - self.beta * _margin(scores))
            case "ipo" | "ipo_sum":
                return (_margin(scores / lengths if self.loss_type == "ipo" else scores) - 1 / (2 * self.beta)) ** 2
            case "orpo":
                return -self.beta * logsigmoid(_margin(log_odds(scores)))


def sigmoid_loss(logits: Tensor, label_smoothing: float) -> Tensor:
    """Cross-entropy with a preference that is taken to be wrong with probability `label_smoothing`."""
    return -(1 - label_smoothing) * logsigmoid(logits) - label_smoothing * logsigmoid(-logits)


def log_odds(log_probs: Tensor) -> Tensor:
    """log(p / (1 - p)). A certain answer would have infinite odds, so p stays just below 1."""
    log_probs = log_probs.clamp_max(-1e-7)
    return log_probs - torch.log(-torch.expm1(log_probs))


def _margin(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]
