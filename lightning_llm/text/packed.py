"""Documents packed into blocks, as batches and as a dataset that needs no Lightning."""

import os
from collections.abc import Container, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.data.dataset import IGNORE, Batch, PlannedDataset
from lightning_llm.data.encoding import Columns
from lightning_llm.data.options import CorpusOptions, Dedup
from lightning_llm.data.planning.best_fit import WholeDocuments
from lightning_llm.data.planning.packing import default_budget
from lightning_llm.data.sources.listing import list_sources
from lightning_llm.data.sources.source import Sources, as_sources
from lightning_llm.data.stream import Unit
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.screening import screen_for
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


def pack_row(
    sequences: Sequence[NDArray[Any]], labels: Sequence[NDArray[Any]] | None = None, *, causal: bool = True
) -> Batch:
    """Sequences end to end in tensors [1, T]. Positions restart at each. A causal model cannot predict the first."""
    lengths = list(map(len, sequences))
    starts, counting = list(accumulate(lengths[:-1], initial=0)), np.arange(max(lengths))
    input_ids = np.concatenate(sequences, dtype=np.int64)
    targets = input_ids.copy() if labels is None else np.concatenate(labels, dtype=np.int64)
    if causal:
        targets[starts] = IGNORE
    positions = np.concatenate([counting[:length] for length in lengths])
    row = {"input_ids": input_ids, "position_ids": positions, "labels": targets}
    return {name: torch.from_numpy(values[None]) for name, values in row.items()}


def pack_records(records: Sequence[Columns]) -> Batch:
    """The row of the records' `input_ids` and any `labels`, with their other arrays."""
    labels = [record["labels"] for record in records] if "labels" in records[0] else None
    row = pack_row([record["input_ids"] for record in records], labels)
    return row | join_arrays(records, besides=row)


def join_arrays(records: Sequence[Columns], besides: Container[str]) -> Batch:
    """Each of the records' other arrays end to end, as a flat tensor."""
    names = (name for name in records[0] if name not in besides)
    return {name: torch.from_numpy(np.concatenate([record[name] for record in records])) for name in names}


def sequences_of(block: Unit, isolate_documents: bool) -> list[Columns]:
    """A block's pieces of documents, or all of them as one. A document's single value then goes to each token."""
    if isolate_documents:
        return block
    spread = [{name: np.broadcast_to(piece[name], piece["input_ids"].shape) for name in piece} for piece in block]
    return [{name: np.concatenate([piece[name] for piece in spread]) for name in block[0]}]


def collate_blocks(blocks: list[Unit], seed: int, *, isolate_documents: bool) -> Batch:
    return pack_records([sequence for block in blocks for sequence in sequences_of(block, isolate_documents)])


class PackedTextDataset(PlannedDataset):
    """One rank's pretraining batches for an epoch, to iterate directly or in a `DataLoader(batch_size=None)`.

    A batch holds `input_ids`, `position_ids` and `labels` of shape [1, T], its own number of `targets`, and the
    `step_targets` of its whole optimiser step over all ranks. All ranks get the same number of batches; one with
    no targets is a filler. The other arguments are those of `PretrainDataModule`.

    Args:
        files: A file, folder, glob, URL or `Source`, or a list of them.
        batches_per_step: Micro-batches in one optimiser step, over all ranks. Default: `world_size`.
    """

    def __init__(
        self,
        files: Sources,
        tokenizer: str | PreTrainedTokenizerBase,
        *,
        max_length: int = 1024,
        batch_tokens: int | None = None,
        batches_per_step: int | None = None,
        stride: int | None = None,
        isolate_documents: bool = True,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        dedup: Dedup = True,
        dedup_threshold: float = 0.6,
        decontaminate: Sources | None = None,
        decontaminate_words: int = 13,
        window_size: int | str = "512MB",
        shuffle_buffer: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        max_bad_fraction: float = 0.01,
        normalize: bool = False,
        use_tokie: bool = True,
    ) -> None:
        packer = WholeDocuments(max_length, default_budget(batch_tokens, max_length), stride, isolate_documents)
        options = CorpusOptions.of(locals())
        self.tokenizer = load_tokenizer(tokenizer)
        encoder = DocumentEncoder(self.tokenizer, use_tokie, normalize)
        collate = partial(collate_blocks, isolate_documents=isolate_documents)
        benchmarks = [] if decontaminate is None else list_sources(as_sources(decontaminate), options.cache(), {})
        screen = screen_for(options, benchmarks, self.tokenizer)
        super().__init__(files, encoder, packer, collate, options, batches_per_step, rank, world_size, screen=screen)
