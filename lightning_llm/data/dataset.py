"""A stream as a PyTorch dataset of whole batches, for loops that use no Lightning."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.cursor import Cursor, WindowStart
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.sources.listing import DATA_FILES, Finder
from lightning_llm.data.sources.source import Sources
from lightning_llm.data.stream import Stream, Unit
from lightning_llm.errors import UserError, require_positive

Batch = dict[str, Any]
Collate = Callable[[list[Unit], int], Batch]
"""From a micro-batch's units and its seed."""

IGNORE = -100


def make_batch(collate: Collate, units: list[Unit], seed: int, is_filler: bool) -> Batch:
    """A filler has no labels, so that it adds nothing to a loss that knows nothing of fillers."""
    batch = collate(units, seed)
    if is_filler and "labels" in batch:
        batch["labels"] = torch.full_like(batch["labels"], IGNORE)
    return batch


class PlannedDataset(IterableDataset[Batch]):
    """Workers take turns, so a `DataLoader(batch_size=None)` yields the same batches with any number of them."""

    def __init__(
        self,
        sources: Sources,
        encoder: Encoder,
        packer: Packer,
        collate: Collate,
        options: CorpusOptions,
        batches_per_step: int | None,
        rank: int,
        world_size: int,
        finder: Finder = DATA_FILES,
        screen: Screen | None = None,
    ) -> None:
        require_positive(world_size=world_size, batches_per_step=batches_per_step)
        if not 0 <= rank < world_size:
            raise UserError(f"rank is {rank}, but with a world_size of {world_size} it must be 0 to {world_size - 1}.")
        self.rank, self.world_size = rank, world_size
        self._batches_per_step = batches_per_step or world_size
        self._packer, self._collate = packer, collate
        self._scratch = scratch_folder(self)
        self._corpus = Corpus.of(sources, encoder, options, self._scratch, finder, screen)
        # In shared memory, so that persistent workers see a new epoch.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        if epoch != self._epoch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch = int(self._epoch)
        self._corpus.state_folder = self._scratch / str(epoch)
        stream = Stream(self._corpus, self._packer, prefetch=turn == 0)
        stream.last_epoch = epoch
        steps = stream.steps(Cursor(WindowStart(epoch)), self._batches_per_step, self.rank, self.world_size)
        try:
            for step, micro_batch in islice(
                ((step, micro_batch) for step, micro_batches in steps for micro_batch in micro_batches),
                turn,
                None,
                workers,
            ):
                batch = make_batch(self._collate, micro_batch.read(), micro_batch.seed, micro_batch.is_filler)
                yield batch | {"targets": micro_batch.targets, "step_targets": step.targets}
        finally:
            stream.close()


def scratch_folder(owner: object) -> Path:
    """A folder, not yet made, that goes when `owner` does in the process that asked for it."""
    folder = Path(tempfile.gettempdir()) / f"lightning_llm-{uuid.uuid4().hex}"
    weakref.finalize(owner, _remove_own, folder, os.getpid())
    return folder


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
