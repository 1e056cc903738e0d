"""Having a task's model answer prompts, and showing the answers to functions as TRL does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor

from lightning_llm.console import say
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.modeling.generation.completions import Budget, Prompts, Sampler
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.loading.vocabulary import stop_tokens, vocabulary_size
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.runtime.out_of_memory import attempt, reclaim
from lightning_llm.runtime.strategies import sharding_weights
from lightning_llm.text.chat.messages import Message
from lightning_llm.text.chat.records import Transcriber
from lightning_llm.text.chat.template import ChatTemplate

T = TypeVar("T")


class Answering:
    """Build it once the model is on its device. A record holds its `prompt` as functions get it, and its `fields`."""

    def __init__(
        self, module: TaskModule, sampling: Sampling, rewards: Rewards, most_tokens: int, budget: Budget | None = None
    ) -> None:
        self._rewards, self._most_tokens, self._trainer = rewards, most_tokens, module.trainer
        tokenizer, path = module.tokenizer, module.packed.path()
        assert isinstance(path, CausalLM)
        ends = ChatTemplate(tokenizer, module.template_variables).end_ids() if tokenizer.chat_template else []
        self.stops = [*stop_tokens(path.model, tokenizer), *ends]
        self._budget = budget or Budget()
        self._sampler = Sampler(path, sampling, self.stops, vocabulary_size(tokenizer))
        self._transcribe = Transcriber(tokenizer)
        if self._sampler.fallback:
            say(self._sampler.fallback)
        rewards.load_models(module.device)

    def sample(self, prompts: Sequence[Prompts], copies: int) -> list[list[list[int]]]:
        """For each batch of prompts, `copies` completions of each prompt."""
        return self._in_memory(partial(self._sampler.sample, prompts, copies, self._most_tokens), prompts, copies)

    def try_out(self, prompts: Sequence[Tensor], copies: int) -> None:
        """Take the memory that `sample` would, if no completion stopped early."""
        self._in_memory(
            partial(self._sampler.try_out, prompts, copies, self._most_tokens), [Prompts(prompts, 0)], copies
        )

    def text_of(self, completion: Sequence[int]) -> str:
        return self._transcribe(completion[:-1] if completion and completion[-1] in self.stops else completion)

    def score(
        self,
        records: Sequence[Mapping[str, Any]],
        completions: list[list[int]],
        places: list[str],
        messages: list[Any] | None = None,
    ) -> Tensor:
        """[completions, functions], with NaN where a function gave None. There is a record for each completion.

        Completions of several turns come with their `messages`.
        """
        trainer = self._trainer
        progress = {"global_step": trainer.global_step, "max_steps": trainer.max_steps, "epoch": trainer.current_epoch}
        shown: list[Any] = messages or [
            text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
            for record, text in zip(records, map(self.text_of, completions), strict=True)
        ]
        arguments = {
            "prompts": [record["prompt"] for record in records],
            "prompt_messages": list(map(_messages_of, records)),
            "completions": shown,
            "completion_ids": [list(ids) for ids in completions],
            "max_completion_length": self._most_tokens,
            "trainer_state": SimpleNamespace(**progress),
        }
        return self._rewards.score(arguments, [record["fields"] for record in records], places)

    def _in_memory(self, sample: Callable[[Budget], T], prompts: Sequence[Prompts], copies: int) -> T:
        """Where the cache does not fit, fewer completions are sampled at once from then on."""
        while not sharding_weights(self._trainer):
            if (rows := self._sampler.rows_at_once(prompts, copies, self._most_tokens, self._budget)) <= copies:
                break
            if done := attempt(partial(sample, self._budget)):
                return done[0]
            self._budget = self._budget._replace(rows=max(rows // 2, copies))
            reclaim(self._trainer.strategy.root_device)
            say(f"Memory ran out in sampling, which goes on with {self._budget.rows:,} completions at once.")
        return sample(self._budget)


def _messages_of(record: Mapping[str, Any]) -> list[Message] | None:
    prompt = record["prompt"]
    found: list[Message] | None = record.get("messages", [{"role": "user", "content": prompt}])
    return found if isinstance(prompt, str) else prompt
