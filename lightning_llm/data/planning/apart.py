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
        layout = self.packer.pack(lengths, targets, seed)
        units = [layout.spans(unit) for unit in range(len(layout.starts))]
        records, skipped, stops = np.array([span for unit in units for span in unit]).T
        counts, each = np.array(list(map(len, units))), np.arange(len(records) + 1)
        own = np.where(np.repeat(counts, counts) > 1, stops - skipped - 1, np.repeat(layout.targets, counts))
        offsets, firsts = (np.concatenate([[0], np.cumsum(sizes)]) for sizes in (stops - skipped, counts))
        edges = each if self.alone else firsts[layout.edges]
        return Pieces(records, offsets, offsets[:-1], offsets[1:], own, edges, skipped, each)

    def for_evaluation(self) -> Packer:
        return Apart(self.packer.for_evaluation(), self.alone)
