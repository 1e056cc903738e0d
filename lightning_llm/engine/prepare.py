"""From shards to prepared shards, once for each cache folder."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from lightning_llm.console import Meter
from lightning_llm.engine.cache import Cache
from lightning_llm.engine.encoding import Encoder, Example, Fatal
from lightning_llm.engine.formats import Malformed, Reader, ReadOptions, Record, file_kind, open_reader, place
from lightning_llm.engine.hashing import digest
from lightning_llm.engine.prepared import PreparedShard, ShardBuilder
from lightning_llm.engine.shards import Shard
from lightning_llm.engine.sources import DataFile
from lightning_llm.errors import UserError

# Enough for a tokenizer to keep every core busy, and little enough to hold as Python objects.
_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 16_000_000


class Preparer:
    """Opens shards, and prepares those that the cache lacks."""

    def __init__(self, encoder: Encoder, cache: Cache) -> None:
        self.encoder = encoder
        self.cache = cache

    def open(self, shards: Sequence[Shard]) -> list[PreparedShard]:
        """Processes that want the same shards divide the work: each first takes those that no other has begun."""
        ready = {shard.number: found for shard in shards if (found := self._cached(shard)) is not None}
        if len(ready) < len(shards):
            with Meter("Preparing data", done=len(ready) / len(shards)) as meter:
                for wait in (False, True):
                    for shard in shards:
                        if shard.number not in ready and (found := self._prepare(shard, wait)) is not None:
                            ready[shard.number] = found
                            meter.update(len(ready) / len(shards))
        return [ready[shard.number] for shard in shards]

    def _key(self, shard: Shard, index: int | None) -> str:
        kinds = [file_kind(file.name) for file in shard.files]
        content = self.cache.content_digest(shard.files)
        return digest(content, kinds, index, shard.count, shard.source.reading, self.encoder.key)

    def _cached(self, shard: Shard) -> PreparedShard | None:
        table = self.cache.get(self._key(shard, shard.index))
        return None if table is None else PreparedShard(table, [file.name for file in shard.files])

    def _prepare(self, shard: Shard, wait: bool) -> PreparedShard | None:
        # A file that can only be read from its start gives all of its shards in one pass.
        only = shard.index if shard.count == 1 or self._reader(shard, shard.files[0]).seekable else None
        with self.cache.lock(self._key(shard, only), wait=wait) as held:
            if not held:
                return None
            if (found := self._cached(shard)) is not None:
                return found
            for index, builder in self._build(shard, only):
                for file in shard.files:
                    file.require_unchanged()
                self.cache.put(self._key(shard, index), builder.table())
            return self._cached(shard)

    def _reader(self, shard: Shard, file: DataFile) -> Reader:
        source = shard.source
        file.require_unchanged()
        options = ReadOptions(source.encoding, source.sample_by, self.encoder.separator, self.encoder.fields(source))
        return open_reader(Path(file.path), file.name, options)

    def _build(self, shard: Shard, only: int | None) -> Iterator[tuple[int, ShardBuilder]]:
        records = (
            (number, record)
            for number, file in enumerate(shard.files)
            for record in self._reader(shard, file).records(shard.count, only)
        )
        empty = set(range(shard.count) if only is None else [only])
        for index, of_shard in groupby(records, key=lambda item: item[1].shard):
            builder = ShardBuilder()
            for batch in _batches(of_shard):
                self._encode(shard, batch, builder)
            empty.remove(index)
            yield index, builder
        yield from ((index, ShardBuilder()) for index in empty)

    def _encode(self, shard: Shard, batch: list[tuple[int, Record]], builder: ShardBuilder) -> None:
        values = [record.value for _, record in batch if not isinstance(record.value, Malformed)]
        outcomes = iter(self.encoder.encode(values, shard.source))
        for file, record in batch:
            outcome = record.value if isinstance(record.value, Malformed) else next(outcomes)
            if isinstance(outcome, Example):
                builder.keep(outcome, file, record.position)
            elif isinstance(outcome, Fatal):
                raise UserError(f"{place(shard.files[file].name, record.position)}: {outcome.detail}")
            else:
                builder.reject(outcome, file, record.position)


def _batches(records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
    batch, characters = [], 0
    for item in records:
        batch.append(item)
        value = item[1].value
        for part in value.values() if isinstance(value, dict) else (value,):
            characters += len(part) if isinstance(part, str | bytes | np.ndarray) else 0
        if len(batch) >= _RECORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
