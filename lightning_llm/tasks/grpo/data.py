"""Data for reinforcement learning: prompts, and whatever the rewards need to judge an answer."""

import sys
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.chat import ChatDataModule
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.options import ChatDataOptions, Inputs
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Encoder
from lightning_llm.data.hashing import Ints, digest
from lightning_llm.data.planning.packing import Layout, Packer, WholeRecords
from lightning_llm.errors import UserError
from lightning_llm.text.chat.examples import TruncationMode
from lightning_llm.text.chat.prompts import PromptEncoder
from lightning_llm.text.packed import join_arrays, pack_row


@dataclass(frozen=True)
class RolloutSize:
    """The module's settings that the plan depends on."""

    num_generations: int = 1
    max_completion_length: int = 0
    num_iterations: int = 1


class GRPODataModule(ChatDataModule):
    """Prompts, with their records' other fields for the reward functions. `max_length` bounds the prompt alone.

    Against `batch_tokens` a prompt counts once, and each of its completions as `max_completion_length`. A batch is one
    row of prompts, with the JSON of each under `records`. `encode` gives `input_ids`, and that JSON as `record`.

    Args:
        train: A file, folder, glob, URL, `Source`, `Dataset` or `DataFrame`, or a list of them or of records.
        system_prompt: For the records that have none of their own and are not already templated.
        truncation_mode: What becomes of a prompt above `max_length`: `drop` or `keep_end`.
    """

    batch_kind = "prompts"

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        system_prompt: str | None = None,
        truncation_mode: TruncationMode = "drop",
        **kwargs: Unpack[ChatDataOptions],
    ) -> None:
        super().__init__(train, truncation_mode=truncation_mode, **kwargs)
        if truncation_mode == "keep_start":
            raise UserError("truncation_mode keep_start would cut off the end of a question. Choose drop or keep_end.")
        self.system_prompt = system_prompt
        self._size = RolloutSize()
        self._generation_batch_size = 1
        self._tools: list[dict[str, Any]] = []

    def meet(self, model: ModelInfo) -> None:
        super().meet(model)
        self._generation_batch_size = model.settings.get("generation_batch_size", self._generation_batch_size)
        wanted = model.settings.get("rollout_size", self._size), model.settings.get("tools", self._tools)
        if wanted != (self._size, self._tools):
            self._size, self._tools = wanted
            self.forget()

    def make_encoder(self, training: bool) -> Encoder:
        return PromptEncoder(self.tokenizer, self.chat_options(), self.system_prompt, self._tools)

    def expand(self, stored: Columns) -> Columns:
        """The prompt alone is the `identity` by which copies and held-out records are found."""
        return {"input_ids": stored["identity"], **stored}

    def make_packer(self) -> Packer:
        return _WholeGroups(self.batch_tokens, self._size)

    def collate(self, records: list[Columns]) -> Batch:
        prompts = [record["input_ids"] for record in records]
        batch = pack_row(prompts, [np.full(len(ids), IGNORE) for ids in prompts])
        batch |= join_arrays(records, besides=("input_ids", "identity", "record"))
        return batch | {"records": [record["record"].tobytes() for record in records]}

    def resume_settings(self) -> dict[str, Any]:
        return super().resume_settings() | asdict(self._size) | {"tools": _described(self._tools)}

    def steps_per_batch(self) -> int:
        return self._size.num_iterations

    def batches_at_once(self) -> int:
        """Those that are sampled together: a whole step's, or in an evaluation enough to fill the sampler once.

        Their number must be the same on every rank.
        """
        if self.trainer is None or self.trainer.training:
            return sys.maxsize
        most_completions = self.batch_tokens // max(self._size.max_completion_length, 1)
        return max(self._generation_batch_size // max(most_completions, self._size.num_generations), 1)


def _described(tools: list[dict[str, Any]]) -> str:
    """Their descriptions are part of every prompt."""
    return ", ".join(f"{each['function']['name']} (of hash {digest(each)[:8]})" for each in tools) or "not set"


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
