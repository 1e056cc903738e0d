"""Preparing a corpus ahead of a run, on all cores, or one part of it on each of several machines."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from lightning_llm.console import say
from lightning_llm.data.cache.eviction import NoRoom
from lightning_llm.data.cache.leases import Hold
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.prefetch import Background, Unsendable
from lightning_llm.data.sources.source import is_remote
from lightning_llm.data.stats import DataStats
from lightning_llm.data.threads import map_in_threads

# A part with so many files has about as much work as any other.
_FILES_A_PART = 8


class Warmed(NamedTuple):
    shards: int
    wanted: int
    """More than `shards` if the cache became full."""
    stats: DataStats
    hold: Hold
    """Keep this while another corpus is warmed, or that one may evict these shards."""


def warm_cache(corpus: Corpus, part: int, parts: int, processes: int) -> Warmed:
    """Prepare every `parts`-th piece of work from number `part` on, in the order in which training needs them."""
    preparer = corpus.preparer
    order = [shard for stretches in corpus.epochs.openings() for all_, a, b in stretches for shard in all_[a:b]]
    work = _pieces_of_work(corpus.shards, preparer, parts)
    shards = [shard for shard in order if work[shard.number] % parts == part]
    # A local file's key is a digest of its bytes, which the cache notes.
    map_in_threads(preparer.cache.content_digest, list({s.first_of_file: s.files for s in shards}.values()), processes)
    hold = preparer.hold(shards if parts == 1 else _known_without_reading(order, shards))
    helpers = _helpers(preparer, shards, min(processes, len(shards)) - 1)
    done: dict[int, DataStats] = {}
    try:
        for number, ready in preparer.each(shards):
            done[number] = ready.remarks() + DataStats(len(ready), int(ready.lengths.sum()))
    except NoRoom:
        if not done:
            raise
    finally:
        for helper in helpers:
            helper.stop()
    stats = sum((done[shard.number] for shard in shards if shard.number in done), DataStats())
    stats.require_few_malformed(corpus.options.max_bad_fraction)
    return Warmed(len(done), len(shards), stats, hold)


def _pieces_of_work(shards: Sequence[Shard], preparer: Preparer, parts: int) -> list[int]:
    """For each shard, the number of its piece.

    Every part that has a shard of a file reads all of that for its key. So a file is divided only if it is too much
    for one part, and need not be read in one pass.
    """
    numbers: list[int] = []
    most = sum(shard.size for shard in shards) / (parts * _FILES_A_PART)
    for _, of_file in groupby(shards, key=lambda shard: shard.first_of_file):
        first = next(of_file)
        is_divided = first.size * first.count > most and preparer.is_read_alone(first)
        start, step = numbers[-1] + 1 if numbers else 0, int(is_divided)
        numbers += [start + step * index for index in range(first.count)]
    return numbers


def _known_without_reading(order: Sequence[Shard], own: Sequence[Shard]) -> list[Shard]:
    """Holding the other parts too keeps this one from evicting them. Naming a local file would mean reading it."""
    return [*own, *(shard for shard in order if is_remote(shard.source))]


def _helpers(preparer: Preparer, shards: Sequence[Shard], count: int) -> list[Background]:
    try:
        return [Background(partial(_help, preparer, shards, number, count + 1)) for number in range(1, count + 1)]
    except Unsendable as error:
        say(str(error))
        return []


def _help(preparer: Preparer, shards: Sequence[Shard], number: int, processes: int) -> None:
    if hasattr(os, "sched_getaffinity") and (own := sorted(os.sched_getaffinity(0))[number::processes]):
        # The tokenizers start a thread for each core that they may use.
        os.sched_setaffinity(0, own)
    for shard in shards:
        if not preparer.seems_cached(shard):
            preparer.prepare(shard, wait=False)
