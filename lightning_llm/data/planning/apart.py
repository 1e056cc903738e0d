"""Micro-batches in which every record can be judged by itself."""

from dataclasses import dataclass

import numpy as np

from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.best_fit import Pieces
from lightning_llm.data.planning.packing import Layout, Packer


@dataclass(frozen=True)
class Apart:
    """As `packer`, but the documents of a block are sequences of their own. With `alone`, each is a micro-batch."""

    packer: Packer
    alone: bool

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        pieces = Pieces.of(self.packer.pack(lengths, targets, seed))
        offsets, counts, each = pieces.offsets, np.diff(pieces.units), np.arange(len(pieces.offsets))
        own = np.where(np.repeat(counts, counts) > 1, np.diff(offsets) - 1, np.repeat(pieces.targets, counts))
        edges = each if self.alone else pieces.units[pieces.edges]
        return Pieces(pieces.order, offsets, offsets[:-1], offsets[1:], own, edges, pieces.skipped, each)

    def for_evaluation(self) -> Packer:
        return Apart(self.packer.for_evaluation(), self.alone)
