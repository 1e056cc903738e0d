"""Completions of several turns: the model calls tools, reads their results, and goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, islice

import torch
from torch import Tensor

from lightning_llm.core.module.answering import Answering
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.module.tools import Result, Toolbox
from lightning_llm.data.hashing import derive_seed
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.generation.completions import Prompts
from lightning_llm.text.chat.calls import Call, CallFormat
from lightning_llm.text.chat.messages import Message
from lightning_llm.text.chat.rendering import Renderer
from lightning_llm.text.chat.template import ChatTemplate


@dataclass
class Episode:
    """One completion. Its `ids` are as they were sampled, with the tools' `results` between them as (start, stop)."""

    prompt: Tensor
    seed: int
    ids: list[int] = field(default_factory=list)
    results: list[tuple[int, int]] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    has_stopped: bool = False
    pending: list[Call] = field(default_factory=list)
    calls: int = 0
    failures: int = 0


class Turns:
    """All episodes of a step take each turn together. `most_rounds` limits their rounds of calls."""

    def __init__(
        self, policy: TaskModule, answering: Answering, tools: Toolbox, most_rounds: int | None, most_tokens: int
    ) -> None:
        self._answering, self._most_rounds, self._most_tokens = answering, most_rounds, most_tokens
        self._model, self._tokenizer = policy.packed.model, policy.tokenizer
        self._format, self._workers = None, tools.start()
        if tools.schemas:
            renderer = Renderer(ChatTemplate(policy.tokenizer, policy.template_variables))
            self._format = CallFormat(renderer, tools.schemas, answering.stops)

    def play(self, batches: Sequence[Prompts], copies: int) -> list[list[Episode]]:
        """For each batch, `copies` episodes of each prompt. Every rank of a sharded model takes part in every turn."""
        episodes = [[Episode(ids, batch.seed) for ids in batch.ids for _ in range(copies)] for batch in batches]
        going, sampled = episodes, self._answering.sample(batches, copies)
        for turn in count(1):
            for own, completions in zip(going, sampled, strict=True):
                for episode, ids in zip(own, completions, strict=True):
                    self._add_turn(episode, ids)
            if self._format is None or (self._most_rounds is not None and turn > self._most_rounds):
                break
            self._call_tools(self._format, episodes, turn)
            going = list(filter(None, ([each for each in own if each.pending] for own in episodes)))
            if not lockstep.most(self._model, len(going)):
                break
            sampled = self._answering.sample([self._next_prompts(own, turn) for own in going], 1)
        return episodes

    def _add_turn(self, episode: Episode, ids: list[int]) -> None:
        episode.ids += ids
        episode.has_stopped, episode.pending = ids[-1] in self._answering.stops, []
        if self._format is None:
            return
        said, calls = self._format.read(str(self._tokenizer.decode(ids[:-1], clean_up_tokenization_spaces=False)))
        message: Message = {"role": "assistant", "content": self._answering.text_of(ids)}
        if calls and episode.has_stopped:
            content = self._answering.text_of(self._tokenizer.encode(said, add_special_tokens=False))
            message |= {"content": content.strip(), "tool_calls": [call.as_message_part() for call in calls]}
            episode.pending = calls
        episode.messages.append(message)

    def _call_tools(self, form: CallFormat, episodes: list[list[Episode]], turn: int) -> None:
        calling = [(place, each) for own in episodes for place, each in enumerate(own) if each.pending]
        seeds = [derive_seed(each.seed, turn, place, n) for place, each in calling for n in range(len(each.pending))]
        results = iter(self._workers.run([call for _, each in calling for call in each.pending], seeds))
        for _, episode in calling:
            self._add_results(form, episode, list(islice(results, len(episode.pending))))

    def _add_results(self, form: CallFormat, episode: Episode, results: list[Result]) -> None:
        """Results that leave no room for an answer are left out, and the episode ends as one that was cut off."""
        episode.calls += len(results)
        episode.failures += sum(result.has_failed for result in results)
        ids, start = form.results(episode.pending, [result.text for result in results]), len(episode.ids)
        if start + len(ids) >= self._most_tokens:
            episode.has_stopped, episode.pending = False, []
            return
        episode.ids += ids
        episode.results.append((start, start + len(ids)))
        for call, result in zip(episode.pending, results, strict=True):
            episode.messages.append({"role": "tool", "name": call.name, "content": result.text})

    def _next_prompts(self, episodes: list[Episode], turn: int) -> Prompts:
        """Of the episodes of one micro-batch, so that their draws follow from its seed."""
        ids = [torch.cat([each.prompt, torch.tensor(each.ids)]) for each in episodes]
        limits = [self._most_tokens - len(each.ids) for each in episodes]
        return Prompts(ids, derive_seed(episodes[0].seed, "turn", turn), limits)
