"""Pairs of a chosen and a rejected answer."""

import numpy as np

from lightning_llm.core.datamodule.chat import ChatDataModule, labels_of
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder
from lightning_llm.text.chat.examples import PairEncoder
from lightning_llm.text.packed import join_arrays, pack_row

_SIDES = ("chosen", "rejected")
_COLUMNS = [f"{side}_{name}" for side in _SIDES for name in ("input_ids", "labels")]


class DPODataModule(ChatDataModule):
    """Pairs of a chosen and a rejected answer. `max_length` bounds each side with its prompt.

    `encode` gives `chosen_input_ids`, `chosen_labels`, `rejected_input_ids` and `rejected_labels`.
    A batch is one row of whole sequences, chosen and rejected in turn. Its `shared` says for each how many leading
    tokens it has in common with its pair's first, so that they are computed, and count against the budget, once.
    """

    batch_kind = "pairs"
    roles = _SIDES

    def make_encoder(self, training: bool) -> Encoder:
        return PairEncoder(self.tokenizer, self.chat_options())

    def expand(self, stored: Columns) -> Columns:
        ids = {f"{side}_input_ids": stored[side] for side in _SIDES}
        return ids | {f"{side}_labels": labels_of(stored[side], stored[f"{side}_trained"]) for side in _SIDES}

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        """A pair is one target."""
        lengths = [len(record[f"{side}_input_ids"]) for side in _SIDES]
        if max(lengths) > self.max_length:
            return Dropped("too long", f"{max(lengths):,} tokens")
        return sum(lengths) - _shared_length(record), 1

    def collate(self, records: list[Columns]) -> Batch:
        ids, labels = (
            [pair[f"{side}_{name}"] for pair in records for side in _SIDES] for name in ("input_ids", "labels")
        )
        shared = [length for pair in records for length in (0, _shared_length(pair))]
        return join_arrays(records, besides=_COLUMNS) | pack_row(ids, labels) | {"shared": shared}


def _shared_length(pair: Columns) -> int:
    """The leading tokens that both sides have in common, and of which none predicts a label."""
    size = min(len(pair[name]) for name in _COLUMNS)
    chosen, chosen_labels, rejected, rejected_labels = (pair[name][:size] for name in _COLUMNS)
    predicts = (chosen_labels[1:] != IGNORE) | (rejected_labels[1:] != IGNORE)
    return int(np.append((chosen != rejected)[:-1] | predicts, True).argmax())
