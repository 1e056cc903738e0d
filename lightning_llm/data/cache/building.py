"""Reading a shard's files and encoding their records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_llm.data import encoding
from lightning_llm.data.cache.prepared import ShardBuilder
from lightning_llm.data.cache.references import References
from lightning_llm.data.cleaning.screen import Screen, Screened
from lightning_llm.data.columns import roots_of
from lightning_llm.data.encoding import Changed, Dropped, Encoder, Example, Fatal, Outcome
from lightning_llm.data.formats import Malformed, Reader, ReadOptions, Record, open_reader, place
from lightning_llm.data.formats.tags import TaggedReader
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.reshaping import ReshapedReader
from lightning_llm.data.sources.files import DataFile, LocalFile, MemoryFile
from lightning_llm.data.sources.source import Source, limits_of
from lightning_llm.data.threads import map_ahead
from lightning_llm.errors import UserError

# Enough for a tokenizer to keep every core busy, and little enough to hold as Python objects.
_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 16_000_000
# With these, one batch is parsed while others are tokenised, and little is left to wait for at a shard's end.
_CHARACTERS_FOR_A_THREAD = 1_500_000
_THREADS = 2
_REMARKS, _SIZED = (Changed, Malformed, Dropped), (str, bytes, np.ndarray)


@dataclass
class _Batch:
    """Records of one part of a file. A place is the number of a file in the shard, and a position in that."""

    part: int
    values: list[Any] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)
    remarks: list[tuple[Changed | Malformed | Dropped, int, int]] = field(default_factory=list)
    """What the reader says of these records, and of those that it could not give."""
    paths: list[str] = field(default_factory=list)
    screened: Screened = field(default_factory=lambda: Screened(None, {}))
    outcomes: Sequence[Outcome] = ()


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
    # Checking a protocol takes as long as reading a small file.
    if not hasattr(encoder, "tags_of"):
        return reader
    listed_at = Path(file.listed_at) if isinstance(file, LocalFile) else path
    if (tags := encoder.tags_of(listed_at)) is None:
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


def build(
    shard: Shard, encoder: Encoder, screen: Screen | None, readers: Iterable[Reader], only: int | None
) -> Iterator[Built]:
    """Part `only` of the shard's files, which `readers` read, or else each of their parts."""
    records = ((number, each) for number, reader in enumerate(readers) for each in reader.records(shard.count, only))
    work = partial(_work_on, encoder, screen, shard)
    if isinstance(encoder, encoding.EncodesInThreads) and encoder.is_thread_safe:
        batches = map_ahead(work, _batches(records, _CHARACTERS_FOR_A_THREAD), _THREADS)
    else:
        batches = map(work, _batches(records, _CHARACTERS_AT_ONCE))
    empty = set(range(shard.count) if only is None else [only])
    for part, of_part in groupby(batches, key=lambda batch: batch.part):
        builder, references = ShardBuilder(), References()
        _collect(shard, encoder, of_part, builder, references)
        empty.remove(part)
        yield Built(part, builder.table(), references)
    yield from (Built(part, ShardBuilder().table(), References()) for part in empty)


def _batches(records: Iterable[tuple[int, Record]], most_characters: int) -> Iterator[_Batch]:
    """Each record comes with the number of its file in the shard."""
    for number, of_part in groupby(records, key=lambda item: item[1].shard):
        batch, characters = _Batch(number), 0
        for file, (_, position, value) in of_part:
            if isinstance(value, _REMARKS):
                batch.remarks.append((value, file, position))
            else:
                batch.values.append(value)
                batch.places.append((file, position))
                for part in value.values() if isinstance(value, dict) else (value,):
                    characters += len(part) if isinstance(part, _SIZED) else 0
            if len(batch.values) + len(batch.remarks) >= _RECORDS_AT_ONCE or characters >= most_characters:
                yield batch
                batch, characters = _Batch(number), 0
        yield batch


def _work_on(encoder: Encoder, screen: Screen | None, shard: Shard, batch: _Batch) -> _Batch:
    """All that needs no other batch."""
    if screen is not None and batch.values:
        batch.screened = screen.apply(batch.values, encoder.fields(shard.source))
    if isinstance(encoder, encoding.RefersToFiles):
        folders = [folder_of(file) for file in shard.files]
        for number, (file, _) in enumerate(batch.places):
            batch.values[number], paths = encoder.locate(batch.values[number], folders[file], shard.source)
            batch.paths += paths
    if not isinstance(encoder, encoding.EncodesShards) and batch.values:
        batch.outcomes = encoder.encode(batch.values, shard.source)
    return batch


def _collect(
    shard: Shard, encoder: Encoder, batches: Iterable[_Batch], builder: ShardBuilder, seen: References
) -> None:
    joins = isinstance(encoder, encoding.EncodesShards)

    def noted() -> Iterator[_Batch]:
        for batch in batches:
            for remark, file, position in batch.remarks:
                if isinstance(remark, Changed):
                    builder.note(remark.note, file, position)
                else:
                    builder.records_before_joining += joins
                    builder.reject(remark, file, position)
            builder.records_before_joining += joins * len(batch.values)
            seen.add(batch.paths)
            yield batch

    for batch, number, outcome in _outcomes(encoder, noted(), shard.source):
        (file, position), (signatures, dropped) = batch.places[number], batch.screened
        if isinstance(outcome, Fatal):
            raise UserError(f"{place(shard.files[file].name, position)}: {outcome.detail}")
        if not isinstance(outcome, Example):
            builder.reject(outcome, file, position)
        elif number in dropped:
            builder.reject(dropped[number], file, position)
        else:
            builder.keep(outcome, file, position)
            if signatures is not None:
                builder.sign(signatures[number])
    if isinstance(encoder, encoding.MeetsFiles):
        seen.add(encoder.take_files())


def _outcomes(encoder: Encoder, batches: Iterable[_Batch], source: Source) -> Iterator[tuple[_Batch, int, Outcome]]:
    """Each with the batch and the number in it of the record that it comes from."""
    if not isinstance(encoder, encoding.EncodesShards):
        yield from ((batch, number, outcome) for batch in batches for number, outcome in enumerate(batch.outcomes))
        return
    owners: list[tuple[_Batch, int]] = []

    def values() -> Iterator[list[Any]]:
        for batch in (batch for batch in batches if batch.values):
            own, batch.values = batch.values, []
            owners.extend((batch, number) for number in range(len(own)))
            yield own

    yield from ((*owners[number], outcome) for number, outcome in encoder.encode_shard(values(), source))
