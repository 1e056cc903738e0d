"""Reading the files of `decontaminate`, through the cache as any other source."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_llm.console import say
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cleaning.contamination import SHORTEST, Benchmarks, Item
from lightning_llm.data.cleaning.texts import strings_in
from lightning_llm.data.cleaning.words import GAP, Words
from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.shards import cut_into_shards
from lightning_llm.data.sources.listing import Listed
from lightning_llm.data.sources.source import Source
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError

_SHARD = 32_000_000
_TOO_SHORT = "too short"


def read_benchmarks(listing: Sequence[Listed], cache: Cache, length: int, max_bad_fraction: float) -> Benchmarks:
    """Each source is one benchmark."""
    return Benchmarks([item for entry in listing for item in _items(entry, cache, length, max_bad_fraction)], length)


def _items(entry: Listed, cache: Cache, length: int, max_bad_fraction: float) -> Iterator[Item]:
    preparer, shortest, stats = Preparer(_RunEncoder(length), cache), min(SHORTEST, length), DataStats()
    for shard in cut_into_shards([entry], _SHARD, lambda _: _SHARD):
        (ready,) = preparer.open([shard])
        stats += ready.remarks() + DataStats(len(ready))
        for row in range(len(ready)):
            columns = ready.columns(row)
            yield Item(entry.label, place(*ready.origin(row)), columns["runs"].copy(), columns["heads"].copy())
    stats.require_few_malformed(max_bad_fraction)
    if not stats.records_kept:
        field = f" in the field {entry.source.text_field}" if entry.source.text_field else ""
        raise UserError(f"decontaminate names {entry.source}, which has no text of {shortest} words or more{field}.")
    if short := stats.dropped.get(_TOO_SHORT):
        say(f"decontaminate cannot match {short:,} record(s) of {entry.label} that have under {shortest} words.")


class _RunEncoder:
    """Every text of a record gives its runs. If none is long enough for one, those of `SHORTEST` words are one each."""

    separator = None

    def __init__(self, length: int) -> None:
        self._length, self._shortest = length, min(SHORTEST, length)
        self.key = digest("runs of words", length)

    def fields(self, source: Source) -> tuple[str, ...] | None:
        return (source.text_field.strip().lower(),) if source.text_field else None

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        texts = [list(strings_in(value, self.fields(source))) for value in values]
        words = Words.of([text for own in texts for text in own])
        spans = iter(zip((words.edges[:-1] + GAP).tolist(), words.counts.tolist(), strict=True))
        return [self._example(words, [next(spans) for _ in own]) for own in texts]

    def _example(self, words: Words, spans: list[tuple[int, int]]) -> Outcome:
        long = [
            (np.arange(start, start + n - self._length + 1), self._length) for start, n in spans if n >= self._length
        ]
        if not (found := long or [(np.array([start]), n) for start, n in spans if n >= self._shortest]):
            return Dropped(_TOO_SHORT)
        runs = np.concatenate([words.runs_at(starts, length) for starts, length in found])
        heads = np.concatenate([words.runs_at(starts, self._shortest) for starts, _ in found])
        return Example({"runs": runs, "heads": heads}, len(runs), 0)
