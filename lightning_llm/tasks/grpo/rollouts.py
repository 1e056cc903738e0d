"""The completions that were sampled for a micro-batch, and their keeping while later steps still train on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.errors import UserError
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.checkpoint_state import require_same_settings
from lightning_llm.runtime.distributed import of_all_ranks


@dataclass
class Rollout:
    """Each prompt's completions in turn. Once stored, all of it is on the CPU, and fit for a checkpoint."""

    completions: list[list[int]]
    stopped: list[bool]
    scores: Tensor
    """[completions, reward functions], with NaN where one does not apply."""
    old: Tensor | None = None
    """The sampling policy's log-probabilities, for the completions that are trained on."""
    reference: Tensor | None = None
    results: list[list[tuple[int, int]]] | None = None
    """The stretches of each completion that tools wrote, which are not trained on."""
    calls: int = 0
    failures: int = 0

    def own_lengths(self) -> Tensor:
        """How many tokens of each completion the model sampled."""
        results = self.results or [[]] * len(self.completions)
        both = zip(self.completions, results, strict=True)
        return torch.tensor([len(ids) - sum(stop - start for start, stop in spans) for ids, spans in both])

    def keep(self, start: int, old: Tensor, reference: Tensor | None) -> None:
        """The log-probabilities from token number `start` on."""

        def joined(earlier: Tensor | None, values: Tensor | None) -> Tensor | None:
            return values if earlier is None or values is None else torch.cat([earlier[:start], values])

        self.old, self.reference = joined(self.old, old), joined(self.reference, reference)


def completion_batch(prompts: Sequence[Tensor], rollout: Rollout, chosen: list[int]) -> Batch:
    """The chosen completions after their prompts, which each group shares. The sampled tokens are the labels.

    With none chosen it is a row without labels, since every rank must run the model.
    """
    copies = len(rollout.completions) // len(prompts)
    ids, labels, shared = [], [], []
    for place, number in enumerate(chosen):
        prompt, completion = prompts[number // copies], torch.tensor(rollout.completions[number])
        ids.append(torch.cat([prompt, completion]))
        labels.append(torch.cat([torch.full_like(prompt, IGNORE), completion]))
        for start, stop in rollout.results[number] if rollout.results else ():
            labels[-1][len(prompt) + start : len(prompt) + stop] = IGNORE
        # Each keeps the prompt's last token, which predicts its first.
        shared.append(len(prompt) - 1 if place and chosen[place - 1] // copies == number // copies else 0)
    if not chosen:
        ids, labels, shared = [prompts[0][:2]], [torch.full_like(prompts[0][:2], IGNORE)], [0]
    positions = torch.cat([torch.arange(len(sequence)) for sequence in ids])
    row = {"input_ids": torch.cat(ids)[None], "position_ids": positions[None], "labels": torch.cat(labels)[None]}
    return row | {"shared": shared}


def _bring_to_host(rollouts: list[Rollout]) -> None:
    """Their log-probabilities, in one read."""
    held = [(each, name) for each in rollouts for name in ("old", "reference") if getattr(each, name) is not None]
    if tensors := [getattr(each, name) for each, name in held]:
        for (each, name), part in zip(held, torch.cat(tensors).cpu().split(list(map(len, tensors))), strict=True):
            setattr(each, name, part.clone())


class RolloutStore:
    """Every rank holds the whole step's rollouts, so a checkpoint between two of their steps suits any world size.

    `settings` are those that a stored rollout depends on.
    """

    def __init__(self, iterations: int, settings: Mapping[str, Any]) -> None:
        self._iterations, self._settings = iterations, dict(settings)
        self._own: dict[int, Rollout] = {}
        self._of_step: dict[int, Rollout] = {}
        self._first_step = 0
        self._latest: Rollout | None = None

    def has(self, rollout: Rollout) -> bool:
        """A micro-batch that is done again, after memory has run out, may have added its rollout already."""
        return rollout is self._latest

    def add(self, info: BatchInfo, rollout: Rollout, trainer: Trainer) -> None:
        """Called by every rank for each micro-batch of a rollout's first step."""
        if self._iterations == 1 or self.has(rollout):
            return
        self._latest = rollout
        if not info.micro_batch.is_filler:
            self._own[info.micro_batch.seed] = rollout
        if info.ends_step:
            _bring_to_host(list(self._own.values()))
            gathered = of_all_ranks(self._own, trainer.world_size)
            self._of_step = {seed: rollout for own in gathered for seed, rollout in own.items()}
            self._own, self._first_step = {}, trainer.global_step

    def of(self, info: BatchInfo, completions: int) -> Rollout:
        """A `skip` that is added between two steps of a rollout changes its number of `completions`."""
        if (rollout := self._of_step.get(info.micro_batch.seed)) is None or len(rollout.completions) != completions:
            raise UserError("The checkpoint lacks the completions that its next step trains on. Use an earlier one.")
        return rollout

    def state(self, global_step: int) -> dict[str, Any] | None:
        if not self._of_step or not self._first_step < global_step < self._first_step + self._iterations:
            return None
        rollouts = {seed: vars(rollout) for seed, rollout in sorted(self._of_step.items())}
        return {"settings": self._settings, "first_step": self._first_step, "rollouts": rollouts}

    def load(self, state: Mapping[str, Any] | None) -> None:
        self._own, self._of_step = {}, {}
        if state is not None:
            require_same_settings(state["settings"], self._settings)
            self._first_step = state["first_step"]
            for seed, saved in state["rollouts"].items():
                on_host: dict[str, Any] = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in saved.items()}
                self._of_step[seed] = Rollout(**on_host)
