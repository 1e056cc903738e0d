"""Reading a shard's files and encoding their records."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_llm.engine.encoding import Encoder, Example, Fatal, RefersToFiles
from lightning_llm.engine.files import DataFile, LocalFile
from lightning_llm.engine.formats import Malformed, Reader, ReadOptions, Record, open_reader, place
from lightning_llm.engine.prepared import ShardBuilder
from lightning_llm.engine.references import References
from lightning_llm.engine.shards import Shard
from lightning_llm.engine.sizes import parse_size
from lightning_llm.errors import UserError

# Enough for a tokenizer to keep every core busy, and little enough to hold as Python objects.
_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 16_000_000

_Numbered = tuple[int, Record]
"""A record with the number of its file in the shard."""


class Built(NamedTuple):
    part: int
    table: pa.RecordBatch
    references: References


def reader_of(shard: Shard, encoder: Encoder, path: Path, name: str) -> Reader:
    source = shard.source
    options = ReadOptions(
        source.encoding,
        source.sample_by,
        encoder.separator,
        encoder.fields(source),
        max_record_size=parse_size("max_record_size", source.max_record_size),
        max_compression_ratio=source.max_compression_ratio,
    )
    return open_reader(path, name, options)


def folder_of(file: DataFile) -> str:
    """What the paths inside a file are relative to."""
    return str(Path(file.path).parent) if isinstance(file, LocalFile) else ""


def build(shard: Shard, encoder: Encoder, paths: Sequence[Path], only: int | None) -> Iterator[Built]:
    """Part `only` of the shard's files, which lie at `paths`, or else each of their parts."""
    records = (
        (number, record)
        for number, (file, path) in enumerate(zip(shard.files, paths, strict=True))
        for record in reader_of(shard, encoder, path, file.name).records(shard.count, only)
    )
    empty = set(range(shard.count) if only is None else [only])
    for part, of_part in groupby(records, key=lambda item: item[1].shard):
        builder, references = ShardBuilder(), References()
        for batch in _batches(of_part):
            _encode(shard, encoder, batch, builder, references)
        empty.remove(part)
        yield Built(part, builder.table(), references)
    yield from (Built(part, ShardBuilder().table(), References()) for part in empty)


def _encode(shard: Shard, encoder: Encoder, batch: list[_Numbered], builder: ShardBuilder, seen: References) -> None:
    readable = [(file, record.value) for file, record in batch if not isinstance(record.value, Malformed)]
    values: list[Any] = [value for _, value in readable]
    if isinstance(encoder, RefersToFiles):
        folders = [folder_of(file) for file in shard.files]
        for index, (file, value) in enumerate(readable):
            values[index], paths = encoder.locate(value, folders[file])
            seen.add(paths)
    outcomes = iter(encoder.encode(values, shard.source))
    for file, record in batch:
        outcome = record.value if isinstance(record.value, Malformed) else next(outcomes)
        if isinstance(outcome, Example):
            builder.keep(outcome, file, record.position)
        elif isinstance(outcome, Fatal):
            raise UserError(f"{place(shard.files[file].name, record.position)}: {outcome.detail}")
        else:
            builder.reject(outcome, file, record.position)


def _batches(records: Iterable[_Numbered]) -> Iterator[list[_Numbered]]:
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
