"""A Hub dataset by name, config and split, as `datasets` understands them.

`datasets` says which files make up the split. Whole Parquet and JSON-lines files are then fetched like any `hf://`
file, which verifies them. Any other file, and the one in which `max_records` ends, is streamed through `datasets`.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import HfFileSystem

from lightning_llm.engine.files import RemoteFile
from lightning_llm.engine.formats import is_data_file
from lightning_llm.engine.local import Accept
from lightning_llm.engine.remote import huggingface
from lightning_llm.engine.remote.origin import require_safe_name
from lightning_llm.engine.sources import Source
from lightning_llm.errors import UserError, import_extra, one_line, suggestion

_ALL = -1
_ROWS_AT_ONCE = 1000


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    _datasets()  # A missing extra is named before the Hub is asked anything.
    commit = huggingface.current_commit(source)
    builder, split = _builder(source, commit), source.split or "train"
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise UserError(f"{source} has no split {split}.{suggestion(split, splits)} It has: {', '.join(splits)}.")
    keys = [url.partition(f"@{commit}/")[2] for url in splits[split]]
    listed = {
        file.key: file
        for file in huggingface.files_under(source, commit, posixpath.commonpath(map(posixpath.dirname, keys)))
    }
    plain = builder.name in ("parquet", "json") and not any(
        getattr(builder.config, option, None) for option in ("field", "filters", "columns")
    )
    files: list[RemoteFile] = []
    left = source.max_records
    for file in (listed[key] for key in keys):
        require_safe_name(file)
        count = 0 if left is None else _count(file, builder.name == "parquet" and plain)
        if left is not None and left <= count:
            return [*files, _streamed(file, left, left / count)]
        files.append(file if plain and is_data_file(file.key) else _streamed(file, _ALL, 1))
        left = None if left is None else left - count
    return files


def fetch(file: RemoteFile, folder: Path) -> Path:
    if file.streamed_records is None:
        return huggingface.fetch(file, folder)
    path = folder / "stream.parquet"
    tables = _tables(file, file.streamed_records)
    if (first := next(tables, None)) is None:
        raise UserError(f"{file.name} holds no record.")
    with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
    return path


def _datasets() -> Any:
    return import_extra("datasets", "datasets", "A Hub dataset by name")


def _builder(source: Source, commit: str, **options: Any) -> Any:
    datasets = _datasets()
    name = f"hf://datasets/{huggingface.repository(source)}"
    try:
        return datasets.load_dataset_builder(name, source.config, revision=commit, **options)
    except (ValueError, RuntimeError, datasets.exceptions.DataFilesNotFoundError) as error:
        raise UserError(f"{source}: {one_line(error, 600)}") from None


def _streamed(file: RemoteFile, records: int, share: float) -> RemoteFile:
    name = file.name if file.name.endswith(".parquet") else f"{file.name}.parquet"
    return replace(file, name=name, size=int(file.size * share) + 1, streamed_records=records)


def _url(file: RemoteFile) -> str:
    return f"hf://datasets/{huggingface.repository(file.source)}@{file.revision}/{file.key}"


def _count(file: RemoteFile, from_footer: bool) -> int:
    if not from_footer:
        return sum(table.num_rows for table in _tables(file, _ALL))
    with HfFileSystem().open(_url(file), block_size=1 << 16) as remote:
        return int(pq.read_metadata(remote).num_rows)


def _tables(file: RemoteFile, records: int) -> Iterator[Any]:
    stream = _builder(file.source, file.revision, data_files={"train": [_url(file)]}).as_streaming_dataset("train")
    stream = stream if records == _ALL else stream.take(records)
    yield from (stream.with_format("arrow").iter(_ROWS_AT_ONCE))
