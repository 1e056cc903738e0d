"""From a batch of prompts to its rollout: sampling the completions, and having the reward functions score them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_llm.core.module.answering import Answering
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.module.tools import Toolbox
from lightning_llm.modeling.generation.completions import Budget, Prompts
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.rollouts import Rollout
from lightning_llm.tasks.grpo.turns import Episode, Turns


class RolloutOptions(NamedTuple):
    size: RolloutSize
    sampling: Sampling
    budget: Budget
    rewards: Rewards
    tools: Toolbox
    max_tool_calling_iterations: int | None


class RolloutGenerator:
    """Build it once the policy is on its device."""

    def __init__(self, policy: TaskModule, options: RolloutOptions) -> None:
        self._size, self._rewards, self._has_tools = options.size, options.rewards, bool(options.tools.names)
        longest = self._size.max_completion_length
        self._answering = Answering(policy, options.sampling, options.rewards, longest, options.budget)
        self._turns = Turns(policy, self._answering, options.tools, options.max_tool_calling_iterations, longest)
        self._sampled: dict[Hashable, list[Episode]] = {}

    def roll_out(self, prompts: Sequence[Tensor], records: list[dict[str, Any]], info: BatchInfo) -> Rollout:
        """The first of a group of micro-batches samples for all of them. A filler takes part, and gets nothing."""
        if info.is_trial:
            return self._longest_rollout(prompts, info)
        own = [] if info.micro_batch.is_filler else [Prompts(prompts, info.micro_batch.seed)]
        if info.ahead is not None or (own and _key(*own) not in self._sampled):
            later = [(batch, batch["batch_info"].micro_batch) for batch in info.ahead or ()]
            wanted = own + [Prompts(prompts_of(batch), each.seed) for batch, each in later if not each.is_filler]
            sampled = dict(zip(map(_key, wanted), self._turns.play(wanted, self._size.num_generations), strict=True))
            self._sampled = self._sampled | sampled if info.ahead is None else sampled
        if not own:
            return idle_rollout(len(prompts) * self._size.num_generations, self._rewards)
        return self._scored(self._sampled.pop(_key(*own)), records, info.micro_batch.places())

    def _scored(self, episodes: list[Episode], records: list[dict[str, Any]], places: list[str]) -> Rollout:
        records = [record for record in records for _ in range(self._size.num_generations)]
        ids, messages = [each.ids for each in episodes], [each.messages for each in episodes]
        scores = self._answering.score(records, ids, places, messages if self._has_tools else None)
        rollout = Rollout(ids, [each.has_stopped for each in episodes], scores)
        if self._has_tools:
            rollout.results = [each.results for each in episodes]
            rollout.calls, rollout.failures = sum(e.calls for e in episodes), sum(e.failures for e in episodes)
        return rollout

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
