"""Reading a shard's files and encoding their records."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from lightning_llm.data import encoding
from lightning_llm.data.cache.prepared import ShardBuilder
from lightning_llm.data.cache.references import References
from lightning_llm.data.columns import roots_of
from lightning_llm.data.encoding import Changed, Dropped, Encoder, Example, Fatal, Outcome
from lightning_llm.data.formats import Malformed, Reader, ReadOptions, Record, open_reader, place
from lightning_llm.data.formats.tags import TaggedReader
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.reshaping import ReshapedReader
from lightning_llm.data.sources.files import DataFile, LocalFile, MemoryFile
from lightning_llm.data.sources.source import Source, limits_of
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


def reader_of(shard: Shard, encoder: Encoder, path: Path, file: DataFile, line_index: Path | None = None) -> Reader:
    source = shard.source
    reader = _with_tags(stored_reader(source, encoder, path, file, line_index), source, encoder, path, file)
    if not source.columns and source.transform is None:
        return reader
    assert not isinstance(source.transform, str), "listing a source resolves its transform"
    return ReshapedReader(reader, file.name, source.columns, source.transform)


def stored_reader(source: Source, encoder: Encoder, path: Path, file: DataFile, line_index: Path | None) -> Reader:
    """The records as the file holds them, before tags, `columns` and `transform`."""
    if isinstance(file, MemoryFile):
        return file.records
    wanted = None if source.transform else encoder.fields(source)
    columns = wanted and (*wanted, *roots_of(source.columns or {}))
    options = ReadOptions(
        source.encoding, source.sample_by, encoder.separator, columns, line_index, **limits_of(source)
    )
    return (file.manifest.open if file.manifest else open_reader)(path, file.name, options)


def _with_tags(reader: Reader, source: Source, encoder: Encoder, path: Path, file: DataFile) -> Reader:
    listed_at = Path(file.listed_at) if isinstance(file, LocalFile) else path
    if not isinstance(encoder, encoding.TakesTags) or (tags := encoder.tags_of(listed_at)) is None:
        return reader
    if isinstance(file, MemoryFile):
        raise UserError(f"{file.name} is in memory, but image_tags belongs to files. Give each record an image field.")
    if not isinstance(file, LocalFile):
        raise UserError(f"{file.name} is remote, but image_tags needs the data and its CSV file on this machine.")
    return TaggedReader(reader, file.name, tags, source.encoding)


def folder_of(file: DataFile) -> str:
    """What the paths inside a file are relative to."""
    if file.manifest:
        return file.manifest.folder
    return str(Path(file.listed_at).parent) if isinstance(file, LocalFile) else ""


def build(shard: Shard, encoder: Encoder, readers: Iterable[Reader], only: int | None) -> Iterator[Built]:
    """Part `only` of the shard's files, which `readers` read, or else each of their parts."""
    records = ((number, each) for number, reader in enumerate(readers) for each in reader.records(shard.count, only))
    empty = set(range(shard.count) if only is None else [only])
    for part, of_part in groupby(records, key=lambda item: item[1].shard):
        builder, references = ShardBuilder(), References()
        _encode(shard, encoder, of_part, builder, references)
        empty.remove(part)
        yield Built(part, builder.table(), references)
    yield from (Built(part, ShardBuilder().table(), References()) for part in empty)


def _encode(
    shard: Shard, encoder: Encoder, records: Iterable[_Numbered], builder: ShardBuilder, seen: References
) -> None:
    places: list[tuple[int, int]] = []
    folders = [folder_of(file) for file in shard.files] if isinstance(encoder, encoding.RefersToFiles) else []
    joins = isinstance(encoder, encoding.EncodesShards)

    def values() -> Iterator[Any]:
        for file, (_, position, value) in records:
            if isinstance(value, Changed):
                builder.note(value.note, file, position)
                continue
            builder.records_before_joining += joins
            if isinstance(value, Malformed | Dropped):
                builder.reject(value, file, position)
                continue
            if folders:
                value, paths = cast(encoding.RefersToFiles, encoder).locate(value, folders[file], shard.source)
                seen.add(paths)
            places.append((file, position))
            yield value

    for number, outcome in _outcomes(encoder, _batches(values()), shard.source):
        file, position = places[number]
        if isinstance(outcome, Example):
            builder.keep(outcome, file, position)
        elif isinstance(outcome, Fatal):
            raise UserError(f"{place(shard.files[file].name, position)}: {outcome.detail}")
        else:
            builder.reject(outcome, file, position)
    if isinstance(encoder, encoding.MeetsFiles):
        seen.add(encoder.take_files())


def _outcomes(encoder: Encoder, batches: Iterable[list[Any]], source: Source) -> Iterable[tuple[int, Outcome]]:
    if isinstance(encoder, encoding.EncodesShards):
        return encoder.encode_shard(batches, source)
    return enumerate(outcome for batch in batches for outcome in encoder.encode(batch, source))


def _batches(values: Iterable[Any]) -> Iterator[list[Any]]:
    batch, characters = [], 0
    for value in values:
        batch.append(value)
        for part in value.values() if isinstance(value, dict) else (value,):
            characters += len(part) if isinstance(part, str | bytes | np.ndarray) else 0
        if len(batch) >= _RECORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
