"""Metrics of the greedy answers that a model gives to the prompts of an evaluation."""

import math
from typing import Any

import orjson
import torch
from torch import Tensor

from lightning_llm.core.module.answering import Answering
from lightning_llm.core.module.metrics import ByRecord, mean_of
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.errors import UserError
from lightning_llm.modeling.generation.completions import Prompts
from lightning_llm.modeling.generation.replies import continuation
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.runtime.batch_info import info_of

_GREEDY = Sampling(top_k=1)


class AnswerMetrics:
    """A batch has the JSON of each sequence under `records`, with the `prompt_length` after which its answer begins."""

    def __init__(self, module: TaskModule, functions: Rewards, most_tokens: int) -> None:
        self._module, self._functions, self._most_tokens = module, functions, most_tokens
        self._answering = Answering(module, _GREEDY, functions, most_tokens)

    def added_to(self, sums: ByRecord, batch: Any) -> ByRecord:
        if (info := info_of(batch)) is None or "records" not in batch:
            raise UserError("val_metrics needs the prompts of conversations. Give the module an SFTDataModule.")
        records = [] if info.micro_batch.is_filler else list(map(orjson.loads, batch["records"]))
        ids, _, _, lengths = row_of(batch)
        prompts = [own[: record["prompt_length"]] for own, record in zip(ids[0].split(lengths), records, strict=False)]
        answers = self._seeing(prompts, batch["images"]) if "images" in batch else self._of_text(prompts)
        names = self._functions.names
        scores = torch.full((1, len(names)), math.nan)
        if records:
            scores = self._answering.score(records, answers, info.micro_batch.places())
        by_name = dict(zip(names, scores.T, strict=True))
        means = {key: total for name, values in by_name.items() for key, total in mean_of(name, values).items()}
        texts = {"completion": list(map(self._answering.text_of, answers))}
        return ByRecord(sums | means, lambda: {**sums.of_records(), **by_name, **texts})

    def _of_text(self, prompts: list[Tensor]) -> list[list[int]]:
        """An answer that would pass the model's last position stops there."""
        limit = position_limit(self._module.packed.model) or math.inf
        limits = [int(min(self._most_tokens, limit - len(prompt))) for prompt in prompts]
        return next(iter(self._answering.sample([Prompts(prompts, 0, limits)] * bool(prompts), 1)), [])

    def _seeing(self, prompts: list[Tensor], images: list[Any]) -> list[list[int]]:
        """Each has inputs of its own, and goes through transformers."""
        model, tokenizer = self._module.packed.model, self._module.tokenizer
        options: dict[str, Any] = {"max_new_tokens": self._most_tokens, "more_stops": self._answering.stops}
        return [
            continuation(model, tokenizer, prompt.tolist(), image_inputs=inputs, **options)
            for prompt, inputs in zip(prompts, images, strict=False)
        ]
