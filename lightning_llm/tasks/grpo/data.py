"""Data for reinforcement learning: prompts, and whatever the rewards need to judge an answer."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_llm.core.datamodule.chat import ChatDataModule, pack_marked
from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.loader import BatchLoader
from lightning_llm.data.dataset import Batch, Collate
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.packing import Layout, Packer, WholeRecords
from lightning_llm.data.stream import Stream, Unit
from lightning_llm.errors import UserError
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.text.chat.examples import TruncationMode
from lightning_llm.text.chat.prompts import PromptEncoder


@dataclass(frozen=True)
class RolloutSize:
    """The module's settings that the plan depends on."""

    num_generations: int = 1
    max_completion_length: int = 0
    num_iterations: int = 1


class GRPODataModule(ChatDataModule):
    """Prompts, with their records' other fields for the reward functions. `max_length` bounds the prompt alone.

    Against `batch_tokens` a prompt counts once, and each of its completions as `max_completion_length`. A batch is one
    row of prompts, with the JSON of each under `records`.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        system_prompt: For the records that have none of their own and are not already templated.
        truncation_mode: What becomes of a prompt above `max_length`: `drop` or `keep_end`.
    """

    _has_adapted = True
    """It may have: nothing counts that of prompts."""

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        system_prompt: str | None = None,
        truncation_mode: TruncationMode = "drop",
        **kwargs: Any,
    ) -> None:
        super().__init__(train, truncation_mode=truncation_mode, **kwargs)
        if truncation_mode == "keep_start":
            raise UserError("truncation_mode keep_start would cut off the end of a question. Choose drop or keep_end.")
        self.system_prompt = system_prompt
        self._size = RolloutSize()
        self._generation_batch_size = 1

    def _meet(self, module: object) -> None:
        super()._meet(module)
        self._size = getattr(module, "_rollout_size", self._size)
        self._generation_batch_size = getattr(module, "_generation_batch_size", self._generation_batch_size)

    def _loader(self, slots: Callable[[], Iterator[BatchInfo]], collate: Collate) -> BatchLoader:
        """The micro-batches that are sampled together. Their number must be the same on every rank."""
        loader, most_completions = super()._loader(slots, collate), self.batch_tokens
        most_completions //= max(self._rollouts().max_completion_length, 1)
        loader.group_size = max(self._generation_batch_size // max(most_completions, self._size.num_generations), 1)
        return loader

    def _rollouts(self) -> RolloutSize:
        self._meet_current()
        return self._size

    def _encoder(self) -> Encoder:
        return PromptEncoder(self.tokenizer, self._chat_options(), self.system_prompt)

    def _packer(self) -> Packer:
        return _WholeGroups(self.batch_tokens, self._rollouts())

    def _stream(self) -> Stream:
        stream = super()._stream()
        stream.repeats = self._rollouts().num_iterations
        return stream

    def _plan_settings(self) -> dict[str, Any]:
        return super()._plan_settings() | asdict(self._rollouts())

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        row = pack_marked([(record["identity"], np.zeros(1, bool)) for (record,) in units])
        return row | {"records": [record["record"].tobytes() for (record,) in units]}


@dataclass(frozen=True)
class _WholeGroups:
    """Leaves room beside each prompt for the longest completions that it can get. Each of those is a target."""

    batch_tokens: int
    size: RolloutSize

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        room = self.size.num_generations * self.size.max_completion_length
        layout = WholeRecords(self.batch_tokens).pack(lengths + room, targets * self.size.num_generations, seed)
        offsets = layout.offsets - room * np.arange(len(layout.offsets))
        return replace(layout, offsets=offsets, starts=offsets[:-1], stops=offsets[1:])

    def for_evaluation(self) -> Packer:
        return self
