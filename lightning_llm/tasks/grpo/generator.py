"""From a batch of prompts to its rollout: sampling the completions, and having the reward functions score them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_llm.core.module.answering import Answering
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.modeling.generation.completions import Prompts
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.rollouts import Rollout


class RolloutGenerator:
    """Build it once the policy is on its device."""

    def __init__(self, policy: TaskModule, size: RolloutSize, sampling: Sampling, rewards: Rewards) -> None:
        self._size, self._rewards = size, rewards
        self._answering = Answering(policy, sampling, rewards, size.max_completion_length)
        self._sampled: dict[Hashable, list[list[int]]] = {}

    def roll_out(self, prompts: Sequence[Tensor], records: list[dict[str, Any]], info: BatchInfo) -> Rollout:
        """The first of a group of micro-batches samples for all of them. A filler takes part, and gets nothing."""
        if info.is_trial:
            return self._longest_rollout(prompts, info)
        own = [] if info.micro_batch.is_filler else [Prompts(prompts, info.micro_batch.seed)]
        if info.ahead is not None or (own and _key(*own) not in self._sampled):
            later = [(batch, batch["batch_info"].micro_batch) for batch in info.ahead or ()]
            wanted = own + [Prompts(prompts_of(batch), each.seed) for batch, each in later if not each.is_filler]
            sampled = self._answering.sample(wanted, self._size.num_generations)
            self._sampled = dict(zip(map(_key, wanted), sampled, strict=True))
        if not own:
            return idle_rollout(len(prompts) * self._size.num_generations, self._rewards)
        completions = self._sampled.pop(_key(*own))
        stopped = [ids[-1] in self._answering.stops for ids in completions]
        records = [record for record in records for _ in range(self._size.num_generations)]
        return Rollout(completions, stopped, self._answering.score(records, completions, info.micro_batch.places()))

    def _longest_rollout(self, prompts: Sequence[Tensor], info: BatchInfo) -> Rollout:
        """For a trial: no completion stops early, and each has an advantage. No reward function is called."""
        self._answering.try_out([*prompts] * (1 + len(info.ahead or ())), self._size.num_generations)
        count = len(prompts) * self._size.num_generations
        scores = (torch.arange(count) % 2).double()[:, None].expand(-1, len(self._rewards.names))
        return Rollout([[0] * self._size.max_completion_length] * count, [True] * count, scores)


def idle_rollout(count: int, rewards: Rewards) -> Rollout:
    """That of a filler: `count` empty completions, which no function has scored."""
    return Rollout([[]] * count, [True] * count, torch.full((count, len(rewards.names)), math.nan).double())


def prompts_of(batch: Any) -> Sequence[Tensor]:
    ids, _, _, lengths = row_of(batch)
    prompts: Sequence[Tensor] = ids[0].split(lengths)
    return prompts


def _key(prompts: Prompts) -> Hashable:
    """A hook may change a batch after its completions were sampled ahead, and it must not get those."""
    return prompts.seed, *(ids.numpy().tobytes() for ids in prompts.ids)
