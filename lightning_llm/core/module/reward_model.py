"""A reward model as a reward function. It reads each conversation through its own tokenizer and template."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from lightning_llm.console import say
from lightning_llm.data.planning.packing import next_fit
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.modeling.loading.heads import head_of, saved_head
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.source import ModelSource, export_in
from lightning_llm.modeling.packed.classifier import Classifier
from lightning_llm.modeling.packed.isolation import is_causal
from lightning_llm.modeling.packed.model import CausalLM, MaskedLM
from lightning_llm.modeling.packed.segments import row_of, shared_starts, token_types_of
from lightning_llm.text.chat.conversations import Conversation
from lightning_llm.text.chat.messages import Message
from lightning_llm.text.chat.rendering import Renderer, without_reserved
from lightning_llm.text.chat.template import ChatTemplate
from lightning_llm.text.packed import pack_row
from lightning_llm.text.tokenization.spans import Rendered

_TOKENS_A_PASS = 8192
_TAGGED = re.compile(
    r"\s*(?:<think>(?P<think>.*?)</think>)?\s*(?:<answer>)?(?P<content>.*?)(?:</answer>)?\s*", re.DOTALL
)
_Encoded = tuple[list[int], list[int]]
"""Ids, and the type of each."""


def names_model(given: object) -> bool:
    """An import path has no slash, and is no folder with a model or a run in it."""
    if isinstance(given, str):
        return "/" in given or any(expand_home(export_in(given)).glob("*config.json"))
    return isinstance(given, os.PathLike) or isinstance(getattr(given, "base_model", None), torch.nn.Module)


class RewardModel:
    """Each rank holds all of it, frozen, from `load` on. `given` is a Hub name, a folder or a model object."""

    def __init__(self, given: Any, model_kwargs: dict[str, Any] | None) -> None:
        self._given, self._options = None if isinstance(given, str | os.PathLike) else given, model_kwargs or {}
        self._name = export_in(os.fspath(given)) if self._given is None else str(given.name_or_path)
        *_, parent, last = ["", "reward_model", *Path(self._name).parts]
        self.__name__ = parent if last in ("model", "best") else last
        self._model: PreTrainedModel | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_given", "_options", "_name", "__name__")} | {"_model": None}

    def load(self, device: torch.device) -> None:
        if self._model is None:
            with torch.inference_mode(False):
                self._model = self._loaded()
        model = self._model
        with torch.inference_mode(False):
            torch.nn.Module.to(model, device)
        self._classifier = Classifier(model, dropout=False)
        kind = None if self._classifier.fallback else CausalLM if is_causal(model) else MaskedLM
        self._path: Any = kind and kind(model, scoring=True, states=True)
        if note := self._classifier.fallback or (self._path and self._path.fallback):
            say(note)

    @torch.no_grad()
    def __call__(
        self, prompts: list[Any], prompt_messages: list[list[Message] | None], completions: list[Any]
    ) -> list[float]:
        encoded = list(map(self._encode, prompts, prompt_messages, completions))
        return torch.cat(list(self._scores(encoded))).tolist()

    def _loaded(self) -> PreTrainedModel:
        source = ModelSource(self._name, model_kwargs=self._options)
        try:
            self._tokenizer = source.tokenizer(self._name)
            head = saved_head(self._name, self._options) if self._given is None else head_of(self._given)
            if head is None or len(head["labels"]) != 1:
                found = "no head for sequences" if head is None else f"{len(head['labels'])} outputs"
                raise UserError(f"it must give one score, and has {found}. RewardModule trains such a model.")
            model = base_of(source.build(AutoModelForSequenceClassification, None, self._given))
        except UserError as error:
            raise UserError(f'reward_funcs: the reward model "{self._name}" cannot be used: {error}') from error
        self._limit, self._renderer = position_limit(model), None
        if self._tokenizer.chat_template:
            template = ChatTemplate(self._tokenizer, notes_of(expand_home(self._name)).get("chat_template_kwargs"))
            plain = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
            self._renderer, self._writes_tags = Renderer(template), "<answer>" in template.text(plain)
        model.requires_grad_(False).eval()
        return model

    def _encode(self, prompt: Any, asked: list[Message] | None, completion: Any) -> _Encoded:
        """Without a template, an encoder gets a pair of texts, and a decoder one text with an EOS."""
        said = without_reserved(
            [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        )
        if self._renderer is not None and asked is not None:
            said = [_without_tags(message) if self._writes_tags else message for message in said]
            text = self._renderer.text(Conversation([*asked, *said], []))
            ids = self._renderer.tokenizer.encode([Rendered(text, [])])[0].ids.tolist()
        else:
            texts = prompt if isinstance(prompt, str) else _joined(prompt), _joined(said)
            if self._tokenizer.sep_token_id is not None:
                pair = self._tokenizer(*texts, truncation=self._limit is not None, max_length=self._limit)
                return pair["input_ids"], pair.get("token_type_ids", [0] * len(pair["input_ids"]))
            ids = self._tokenizer.encode("".join(texts) + str(self._tokenizer.eos_token or ""), verbose=False)
        # The end of a long one holds the answer.
        ids = ids[-self._limit :] if self._limit else ids
        return ids, [0] * len(ids)

    def _scores(self, encoded: Sequence[_Encoded]) -> Iterator[Tensor]:
        """A group's prompt is computed once."""
        edges = next_fit(np.cumsum([0, *(len(ids) for ids, _ in encoded)]), _TOKENS_A_PASS).tolist()
        for own in (encoded[start:stop] for start, stop in pairwise(edges)):
            batch = pack_row([np.array(ids) for ids, _ in own])
            batch["token_type_ids"] = torch.tensor([[kind for _, kinds in own for kind in kinds]])
            row, types = row_of(batch), token_types_of(batch)
            shared = shared_starts([torch.tensor(ids) for ids, _ in own])
            yield self._classifier.logits(
                row, types, self._path and partial(self._path.hidden_states, row, shared, types)
            )[:, 0]


def _without_tags(message: Message) -> Message:
    """For a template that writes the think and answer tags itself."""
    if message["role"] != "assistant" or (parts := _TAGGED.fullmatch(message["content"])) is None:
        return message
    return message | {name: text for name, text in parts.groupdict().items() if text is not None}


def _joined(messages: Sequence[Message]) -> str:
    return "\n".join(message["content"] for message in messages)
