"""The characters of a corpus's transcripts, for the `chars` tokenizer."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from lightning_llm.audio import manifests
from lightning_llm.audio.clips import ClipEncoder
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.transcripts import Labeller
from lightning_llm.console import say
from lightning_llm.data.atomic import atomic
from lightning_llm.data.cache.prepare import Preparer
from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.encoding import Example, Outcome
from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.shards import Shard, cut_into_shards
from lightning_llm.data.sources.source import Source, is_remote

_BYTES_AT_ONCE = 1_000_000


class _Characters:
    """Makes one example of a whole shard, its distinct code points, and touches no audio."""

    separator = None

    def __init__(self, folding: Folding) -> None:
        self._folding = folding
        self.key = digest("characters", folding)

    def fields(self, source: Source) -> tuple[str, ...]:
        return manifests.transcript_fields(source)

    def encode_shard(self, batches: Iterable[Sequence[Any]], source: Source) -> Iterator[tuple[int, Outcome]]:
        found: set[str] = set()
        for record in (record for batch in batches for record in batch):
            found.update(self._folding(manifests.transcript_in(record, source)))
        if found:
            (points,) = Labeller(None, add_bos=False, add_eos=False).encode(["".join(sorted(found))])
            yield 0, Example({"labels": points}, 1, 0)


def alphabet_of(corpus: Corpus, folding: Folding) -> str:
    """The characters of a corpus labelled in code points. The run keeps them, so a resume reads nothing again."""
    if corpus.is_one_window:
        return _distinct(next(corpus.epoch()).window.shards)
    note = corpus.state_folder / "alphabet.txt"
    if not note.is_file():
        if any(is_remote(shard.source) for shard in corpus.shards):
            say("Fetching all of train once to find the characters of its transcripts. Set alphabet to skip that.")
        # A user's own `encode` may change the transcripts, and then only the prepared clips tell.
        if isinstance(corpus.preparer.encoder, ClipEncoder):
            preparer = Preparer(_Characters(folding), corpus.preparer.cache)
            alphabet = _distinct(shard for own in _by_size(corpus.shards) for shard in preparer.open([own]))
        else:
            groups = (order[start:stop] for stretches in corpus.epochs.openings() for order, start, stop in stretches)
            alphabet = _distinct(shard for group in groups for shard in corpus.preparer.open(group))
        with atomic(note) as partial:
            partial.write_text(alphabet, "utf-8")
    return note.read_text("utf-8")


def _by_size(shards: Sequence[Shard]) -> list[Shard]:
    """The same files in shards that follow their own bytes. Those that follow their audio would be thousands."""
    listing = []
    for _, group in groupby((shard for shard in shards if shard.index == 0), lambda shard: id(shard.source)):
        own = list(group)
        files = [replace(f, manifest=f.manifest and f.manifest._replace(named=0)) for shard in own for f in shard.files]
        listing.append((own[0].source, own[0].label, files))
    return cut_into_shards(listing, _BYTES_AT_ONCE, lambda _: sys.maxsize)


def _distinct(shards: Iterable[PreparedShard]) -> str:
    points = {point for shard in shards if len(shard) for point in np.unique(shard.flat("labels")[1]).tolist()}
    return "".join(map(chr, sorted(points)))
