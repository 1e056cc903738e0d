"""Pairs of a chosen and a rejected answer."""

import numpy as np

from lightning_llm.core.datamodule.chat import SIDE_COLUMNS, SIDES, ChatDataModule, expand_sides, shared_length
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder
from lightning_llm.text.chat.examples import PairEncoder
from lightning_llm.text.chat.feedback import MarginEncoder
from lightning_llm.text.packed import join_arrays, pack_row


class DPODataModule(ChatDataModule):
    """Pairs of a chosen and a rejected answer. `max_length` bounds each side with its prompt.

    `encode` gives `chosen_input_ids`, `chosen_labels`, `rejected_input_ids` and `rejected_labels`, and for a reward
    model the `margin`.
    A batch is one row of whole sequences, chosen and rejected in turn. Its `shared` says for each how many leading
    tokens it has in common with its pair's first, so that they are computed, and count against the budget, once.
    """

    batch_kind = "pairs"
    roles = SIDES
    _keeps_margins = False

    def meet(self, model: ModelInfo) -> None:
        super().meet(model)
        if (wanted := bool(model.settings.get("reads_margins"))) != self._keeps_margins:
            self._keeps_margins = wanted
            self.forget()

    def make_encoder(self, training: bool) -> Encoder:
        return (MarginEncoder if self._keeps_margins else PairEncoder)(self.tokenizer, self.chat_options())

    def expand(self, stored: Columns) -> Columns:
        return {**expand_sides(stored), **({"margin": stored["margin"]} if self._keeps_margins else {})}

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        """A pair is one target."""
        lengths = [len(record[f"{side}_input_ids"]) for side in SIDES]
        if max(lengths) > self.max_length:
            return Dropped("too long", f"{max(lengths):,} tokens")
        return sum(lengths) - shared_length(record), 1

    def collate(self, records: list[Columns]) -> Batch:
        ids, labels = (
            [pair[f"{side}_{name}"] for pair in records for side in SIDES] for name in ("input_ids", "labels")
        )
        shared = [length for pair in records for length in (0, shared_length(pair))]
        batch = join_arrays(records, besides=SIDE_COLUMNS) | pack_row(ids, labels) | {"shared": shared}
        # Half precision would round a tensor, and leaves an array alone.
        return batch | ({"margin": np.asarray(batch["margin"], np.float32)} if self._keeps_margins else {})
