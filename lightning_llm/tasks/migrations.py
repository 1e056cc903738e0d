"""How version 1 of a DataModule's state read its data.

A checkpoint's cursor counts those records, and its model has never seen those that were held out then. So a run that
began that way goes on that way.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from lightning_llm.data.cache.prepared import PreparedShard, ShardBuilder
from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.source import Source
from lightning_llm.text.chunks import ChunkEncoder


class ChunksFirst:
    """Masked LM joined a shard's documents first, so its records for deduplication and holding out were chunks."""

    separator = None

    def __init__(self, encoder: ChunkEncoder, dedup: bool) -> None:
        self._encoder, self._dedup = encoder, dedup
        self.key = digest("chunks first", encoder.key, encoder.room, encoder.masking.probability, dedup)

    def fields(self, source: Source) -> tuple[str, ...]:
        return self._encoder.fields(source)

    def encode_shard(self, batches: Iterable[Sequence[Any]], source: Source) -> Iterator[tuple[int, Outcome]]:
        builder = ShardBuilder()
        for number, outcome in self._encoder.encode_shard(batches, source):
            if isinstance(outcome, Example):
                builder.keep(outcome, 0, number)
            else:
                yield number, outcome
        documents = PreparedShard(builder.table(), [""])
        every = np.arange(len(documents))
        rows = np.sort(documents.hashes.first_copies()) if self._dedup else every
        yield from ((documents.origin(row)[1], Dropped("duplicate")) for row in np.setdiff1d(every, rows))
        chunks = self._encoder.join(documents, rows, np.zeros_like(rows))
        for row, (length, targets) in enumerate(zip(chunks.lengths.tolist(), chunks.targets.tolist(), strict=True)):
            columns = dict(chunks.columns(row))
            if "word_starts" in columns:
                columns["identity"] = np.frombuffer(xxhash.xxh3_128_digest(columns["input_ids"].data), np.uint8)
            yield (
                chunks.origins(row)[0][1],
                Example(columns, length, targets) if targets else Dropped("no token to mask"),
            )
