"""The losses of GRPO and GSPO. Log-probabilities are [completions, longest], and a mask marks the real tokens."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_llm.errors import UserError, require_choice, require_not_negative, require_positive

Reduction = Literal["grpo", "dapo", "dr_grpo"]
RatioLevel = Literal["token", "sequence"]
RewardScale = Literal["group", "none"]


class Groups(NamedTuple):
    advantages: Tensor
    """[completions]"""
    spreads: Tensor
    """The sample standard deviation of each group that has two rewards or more."""


class PolicyTerms(NamedTuple):
    """Sums over the completions. `clipped` counts tokens, or with sequence ratios completions."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor


@dataclass(frozen=True)
class PolicyLoss:
    max_completion_length: int
    loss_type: Reduction = "dapo"
    importance_sampling_level: RatioLevel = "token"
    scale_rewards: RewardScale = "group"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    beta: float = 0.0

    def __post_init__(self) -> None:
        require_choice(Reduction, loss_type=self.loss_type)
        require_choice(RatioLevel, importance_sampling_level=self.importance_sampling_level)
        require_choice(RewardScale, scale_rewards=self.scale_rewards)
        require_positive(epsilon=self.epsilon, epsilon_high=self.epsilon_high)
        if self.delta is not None and not self.delta > self._highest:
            raise UserError(f"delta is {self.delta}, but it must be above the highest ratio, {self._highest:g}.")
        require_not_negative(beta=self.beta)

    def compare(self, rewards: Tensor) -> Groups:
        """From rewards [prompts, generations]. A NaN stands for none: it is left out, and its advantage is 0."""
        centred = rewards - rewards.nanmean(1, keepdim=True)
        # The mean of equal numbers may be rounded, and such a group must count as having nothing to teach.
        is_flat = rewards.nan_to_num(-math.inf).amax(1) <= rewards.nan_to_num(math.inf).amin(1)
        centred = centred.nan_to_num().masked_fill(is_flat[:, None], 0)
        scored = rewards.isfinite().sum(1)
        spreads = (centred.square().sum(1) / (scored - 1).clamp_min(1)).sqrt()
        advantages = centred / (spreads[:, None] + 1e-4) if self.scale_rewards == "group" else centred
        return Groups(advantages.flatten().float(), spreads[scored > 1])

    def targets(self, lengths: Tensor) -> int:
        """What the summed loss of completions of these lengths is divided by."""
        return int(lengths.sum()) if self.loss_type == "dapo" else len(lengths)

    def __call__(
        self, policy: Tensor, old: Tensor, reference: Tensor | None, advantages: Tensor, mask: Tensor
    ) -> PolicyTerms:
        """`old` is the policy that sampled the completions. All three are 0 outside `mask`."""
        lengths, advantages = mask.sum(1, keepdim=True).clamp_min(1), advantages[:, None]
        by_sequence = self.importance_sampling_level == "sequence"
        ratio = ((policy - old).sum(1, keepdim=True) / lengths if by_sequence else policy - old).exp()
        capped = ratio if self.delta is None else ratio.clamp_max(self.delta)
        losses = -torch.min(capped * advantages, ratio.clamp(1 - self.epsilon, self._highest) * advantages)
        kl = torch.zeros_like(policy) if reference is None else (gap := reference - policy).expm1() - gap
        losses = (losses + self.beta * kl) * mask
        clipped = torch.where(advantages > 0, ratio > self._highest, (ratio < 1 - self.epsilon) & (advantages < 0))
        return PolicyTerms((losses / self.divisors(mask)).sum(), kl.detach().sum(), clipped.sum())

    def divisors(self, mask: Tensor) -> Tensor | int:
        """What the terms of each completion's tokens are divided by, before they are summed."""
        if self.loss_type == "grpo":
            return mask.sum(1, keepdim=True).clamp_min(1)
        return 1 if self.loss_type == "dapo" else self.max_completion_length

    def first_slopes(self, advantages: Tensor, mask: Tensor) -> Tensor | None:
        """The gradient at each log-probability while the policy is the one that sampled, if it is known beforehand."""
        if self.beta:
            return None
        policy = torch.zeros(mask.shape, dtype=torch.float32, device=mask.device, requires_grad=True)
        with torch.enable_grad():
            return torch.autograd.grad(self(policy, policy.detach(), None, advantages, mask).loss, policy)[0]

    @property
    def _highest(self) -> float:
        return 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
