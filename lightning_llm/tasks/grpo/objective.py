"""The passes that train on a rollout: the policy's loss, with the KL from a reference or from a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_llm.core.module.metrics import ByRecord, Sums, mean_of
from lightning_llm.core.module.packed import Packed, Reference
from lightning_llm.modeling.transfer import send
from lightning_llm.tasks.grpo.loss import PolicyLoss
from lightning_llm.tasks.grpo.rollouts import Rollout, completion_batch


@dataclass(frozen=True)
class Objective:
    """`frozen` is the teacher if there is a `distillation_weight`, and else the reference of a loss with a `beta`."""

    policy: Packed
    frozen: Reference
    loss: PolicyLoss
    temperature: float
    mask_truncated: bool
    distillation_weight: float | None

    def sums(
        self, prompts: Sequence[Tensor], rollout: Rollout, advantages: Tensor, part: slice, is_fresh: bool, keeps: bool
    ) -> Sums:
        """Of a `part` of the completions, in their order. With `keeps`, the rollout notes what later steps need."""
        lengths = rollout.own_lengths() * (torch.tensor(rollout.stopped) if self.mask_truncated else 1)
        chosen, own = self._choose(lengths, advantages, part)
        batch, advantages = completion_batch(prompts, rollout, chosen.tolist()), advantages[chosen]
        mask = torch.arange(int(lengths.max())) < lengths[chosen, None]
        if is_fresh and self.loss.beta:
            reference: Tensor | None = self.frozen.log_probs(batch, self.temperature).of_labels
        else:
            reference = None if rollout.reference is None else rollout.reference[own]
        slopes = self.loss.first_slopes(advantages, mask) if is_fresh or not advantages.any() else None
        shares = (mask / self.loss.divisors(mask))[mask].float()
        teacher = None if self.distillation_weight is None else self.frozen
        found = self.policy.log_probs(
            batch, self.temperature, slopes=None if slopes is None else slopes[mask], teacher=teacher, kl_slopes=shares
        )
        policy, device = found.of_labels, found.of_labels.device
        old = policy.detach() if is_fresh or rollout.old is None else rollout.old[own]
        if keeps:
            rollout.keep(own.start, old, reference)
        anchor = None if reference is None else _padded(reference, mask, device)
        on_device = send(advantages, device), send(mask, device)
        loss, kl, clipped = self.loss(_padded(policy, mask, device), _padded(old, mask, device), anchor, *on_device)
        if found.kl is not None and self.distillation_weight is not None:
            loss, kl = (
                loss + self.distillation_weight * (found.kl * send(shares, device)).sum(),
                found.kl.detach().sum(),
            )
        return self._named(loss, kl if self.loss.beta or teacher else None, clipped, lengths[part])

    def divergence(self, prompts: Sequence[Tensor], rollout: Rollout) -> ByRecord:
        """For an evaluation: the `kl` of a token from the teacher. That is the `loss` of each prompt too."""
        lengths = rollout.own_lengths()
        batch = completion_batch(prompts, rollout, lengths.nonzero()[:, 0].tolist())
        kl = self.policy.log_probs(batch, self.temperature, teacher=self.frozen).kl
        assert kl is not None
        sizes = lengths.view(len(prompts), -1).sum(1).tolist()
        sums = mean_of("kl", kl, len(kl)) | mean_of("loss", kl, len(kl))
        return ByRecord(sums, lambda: {"loss": torch.stack([own.mean() for own in kl.split(sizes)])})

    def _choose(self, lengths: Tensor, advantages: Tensor, part: slice) -> tuple[Tensor, slice]:
        """The completions of the part that have a gradient, and where their tokens lie among those of all parts.

        Without a KL or a balancing loss, a completion with no advantage has none, and is not computed.
        """
        needs_all = bool(self.loss.beta or self.distillation_weight is not None or self.policy.path().route.balanced)
        chosen = ((lengths > 0) & ((advantages != 0) | needs_all)).nonzero()[:, 0]
        own = slice(*(int(lengths[chosen[chosen < edge]].sum()) for edge in (part.start, part.stop)))
        return chosen[(chosen >= part.start) & (chosen < part.stop)], own

    def _named(self, loss: Tensor, kl: Tensor | None, clipped: Tensor, lengths: Tensor) -> Sums:
        tokens = int(lengths.sum())
        ratios = len(lengths) if self.loss.importance_sampling_level == "sequence" else tokens
        sums: Sums = {"loss": loss, "targets": self.loss.targets(lengths), **mean_of("clip_ratio", clipped, ratios)}
        return sums | ({} if kl is None else mean_of("kl", kl, tokens))


def _padded(values: Tensor, mask: Tensor, device: torch.device) -> Tensor:
    places, values = send(mask.flatten().nonzero().flatten(), device), send(values, device)
    return values.new_zeros(mask.numel()).index_copy(0, places, values).view(mask.shape)
