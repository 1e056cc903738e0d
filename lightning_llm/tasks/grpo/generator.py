"""From a batch of prompts to its rollout: sampling the completions, and having the reward functions score them."""

import math
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_llm.console import say
from lightning_llm.core.module.task import TaskModule
from lightning_llm.modeling.generation.completions import Prompts, Sampler
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.loading.vocabulary import stop_tokens, vocabulary_size
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.rollouts import Rollout
from lightning_llm.tasks.grpo.scoring import Rewards
from lightning_llm.text.chat.prompts import Transcriber
from lightning_llm.text.chat.template import ChatTemplate


class RolloutGenerator:
    """Build it once the policy is on its device."""

    def __init__(self, policy: TaskModule, size: RolloutSize, sampling: Sampling, rewards: Rewards) -> None:
        self._size, self._rewards, self._trainer = size, rewards, policy.trainer
        tokenizer, path = policy.tokenizer, policy.packed.path()
        assert isinstance(path, CausalLM)
        ends = ChatTemplate(tokenizer, policy.template_variables).end_ids() if tokenizer.chat_template else []
        stops = [*stop_tokens(path.model, tokenizer), *ends]
        self._sampler = Sampler(path, sampling, stops, vocabulary_size(tokenizer))
        self._transcribe = Transcriber(tokenizer)
        self._sampled: dict[Hashable, list[list[int]]] = {}
        if self._sampler.fallback:
            say(self._sampler.fallback)

    def roll_out(self, prompts: Sequence[Tensor], records: list[dict[str, Any]], info: BatchInfo) -> Rollout:
        """The first of a group of micro-batches samples for all of them. A filler takes part, and gets nothing."""
        own = [] if info.micro_batch.is_filler else [Prompts(prompts, info.micro_batch.seed)]
        if info.ahead is not None or (own and _key(*own) not in self._sampled):
            later = [(batch, batch["batch_info"].micro_batch) for batch in info.ahead or ()]
            wanted = own + [Prompts(prompts_of(batch), each.seed) for batch, each in later if not each.is_filler]
            sampled = self._sampler.sample(wanted, self._size.num_generations, self._size.max_completion_length)
            self._sampled = dict(zip(map(_key, wanted), sampled, strict=True))
        if not own:
            return idle_rollout(len(prompts) * self._size.num_generations, self._rewards)
        completions = self._sampled.pop(_key(*own))
        stopped = [ids[-1] in self._sampler.stops for ids in completions]
        records = [record for record in records for _ in range(self._size.num_generations)]
        arguments = self._reward_arguments(records, completions, stopped)
        scores = self._rewards.score(arguments, [record["fields"] for record in records], info.micro_batch.places())
        return Rollout(completions, stopped, scores)

    def _reward_arguments(
        self, records: list[dict[str, Any]], completions: list[list[int]], stopped: list[bool]
    ) -> dict[str, Any]:
        """Under TRL's names."""
        texts = [self._transcribe(ids[:-1] if ended else ids) for ids, ended in zip(completions, stopped, strict=True)]
        trainer = self._trainer
        progress = {"global_step": trainer.global_step, "max_steps": trainer.max_steps, "epoch": trainer.current_epoch}
        return {
            "prompts": [record["prompt"] for record in records],
            "completions": [
                text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
                for record, text in zip(records, texts, strict=True)
            ],
            "completion_ids": [list(ids) for ids in completions],
            "max_completion_length": self._size.max_completion_length,
            "trainer_state": SimpleNamespace(**progress),
        }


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
