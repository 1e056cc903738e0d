"""Data for preference training."""

from lightning_llm.core.datamodule.chat import ChatDataModule, pack_marked
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.stream import Unit
from lightning_llm.text.chat.examples import PairEncoder


class DPODataModule(ChatDataModule):
    """Pairs of a chosen and a rejected answer. `max_length` bounds each side with its prompt.

    A batch is one row of whole sequences, chosen and rejected in turn. Its `shared` says for each how many leading
    tokens it has in common with its pair's first, so that they are computed, and count against the budget, once.
    """

    _roles = ("chosen", "rejected")

    def _encoder(self) -> Encoder:
        return PairEncoder(self.tokenizer, self._chat_options())

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        sides = [(pair[side], pair[f"{side}_trained"]) for (pair,) in units for side in ("chosen", "rejected")]
        return pack_marked(sides) | {"shared": [size for (pair,) in units for size in (0, int(pair["shared"][0]))]}
