"""Having a task's model answer prompts, and showing the answers to functions as TRL does."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from lightning_llm.console import say
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.modeling.generation.completions import Sampler
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.loading.vocabulary import stop_tokens, vocabulary_size
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.text.chat.records import Transcriber
from lightning_llm.text.chat.template import ChatTemplate


class Answering:
    """Build it once the model is on its device. A record holds its `prompt` as functions get it, and its `fields`."""

    def __init__(self, module: TaskModule, sampling: Sampling, rewards: Rewards, most_tokens: int) -> None:
        self._rewards, self._most_tokens, self._trainer = rewards, most_tokens, module.trainer
        tokenizer, path = module.tokenizer, module.packed.path()
        assert isinstance(path, CausalLM)
        ends = ChatTemplate(tokenizer, module.template_variables).end_ids() if tokenizer.chat_template else []
        self.stops = [*stop_tokens(path.model, tokenizer), *ends]
        self.sampler = Sampler(path, sampling, self.stops, vocabulary_size(tokenizer))
        self._transcribe = Transcriber(tokenizer)
        if self.sampler.fallback:
            say(self.sampler.fallback)

    def text_of(self, completion: Sequence[int]) -> str:
        return self._transcribe(completion[:-1] if completion and completion[-1] in self.stops else completion)

    def score(self, records: Sequence[Mapping[str, Any]], completions: list[list[int]], places: list[str]) -> Tensor:
        """[completions, functions], with NaN where a function gave None. There is a record for each completion."""
        trainer = self._trainer
        progress = {"global_step": trainer.global_step, "max_steps": trainer.max_steps, "epoch": trainer.current_epoch}
        arguments = {
            "prompts": [record["prompt"] for record in records],
            "completions": [
                text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
                for record, text in zip(records, map(self.text_of, completions), strict=True)
            ],
            "completion_ids": [list(ids) for ids in completions],
            "max_completion_length": self._most_tokens,
            "trainer_state": SimpleNamespace(**progress),
        }
        return self._rewards.score(arguments, [record["fields"] for record in records], places)
