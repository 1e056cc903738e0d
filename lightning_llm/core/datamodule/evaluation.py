"""Validation and test data: every record once, in file order, one source at a time."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from lightning_llm.data.cache.prepared import TABLE_OVERHEAD
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.planning.window import Selection, Window
from lightning_llm.data.stats import DataStats
from lightning_llm.data.stream import OnEveryRank, evaluation_batches
from lightning_llm.runtime.batch_info import BatchInfo

Labelled = tuple[str, Window, dict[str, DataStats]]
"""A window with its source's label, and the stats up to and with it."""


class SourceWindows:
    """The windows of one corpus after another. Up to a window's worth stays open, and so in the cache."""

    def __init__(self, corpora: Mapping[str, Corpus], window_size: int, on_every_rank: OnEveryRank) -> None:
        self._corpora = corpora
        self._on_every_rank = on_every_rank
        self._is_small = sum(shard.size for corpus in corpora.values() for shard in corpus.shards) <= window_size
        self._kept: list[Labelled] = []
        self.stats: dict[str, DataStats] = {}
        """Of the windows that have been opened, those with no record too."""

    def __iter__(self) -> Iterator[Labelled]:
        if not self._is_small:
            return self._open()
        self._kept = self._kept or list(self._open())
        return iter(self._kept)

    def room_needed(self) -> int:
        """In the cache, once all have been opened."""
        if self._is_small:
            return sum(shard.table.nbytes + TABLE_OVERHEAD for _, window, _ in self._kept for shard in window.shards)
        return max(corpus.room_needed() for corpus in self._corpora.values())

    def _open(self) -> Iterator[Labelled]:
        self.stats = {}
        for label, corpus in self._corpora.items():
            start = WindowStart()
            while start.epoch == 0:
                opened = self._on_every_rank(partial(corpus.open, start))
                start, self.stats = opened.following, self.stats | opened.stats
                yield label, opened.window, self.stats


def held_out_windows(corpus: Corpus, on_every_rank: OnEveryRank) -> Iterator[Labelled]:
    held_out = on_every_rank(lambda: corpus.held_out)
    stats: dict[str, DataStats] = {}
    for label, rows in held_out.rows.items():
        window = Window([Selection.of(held_out.shard, rows, corpus.preparer.encoder, np.zeros_like(rows), label)])
        stats = stats | {label: DataStats(len(window), int(window.lengths.sum()))}
        yield label, window, stats


def evaluation_infos(
    windows: Iterable[Labelled], packer: Packer, seed: int, rank: int, world: int
) -> Iterator[BatchInfo]:
    content = records = 0
    for label, window, stats in windows:
        content += sum(int(shard.hashes.high.sum()) for shard in window.shards)
        for micro_batch in evaluation_batches(window, packer, seed, rank, world, records):
            yield BatchInfo(micro_batch, source=label, stats=stats, content=content)
        records += len(window)
