"""A Hub dataset by name, config and split, as `datasets` understands them.

`datasets` says which files make up the split. Whole files are then fetched like any `hf://` file, which verifies
them, and `datasets` converts those in a format of its own. The file in which `max_records` ends is streamed.
"""

import glob
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import HfFileSystem

from lightning_llm.data.formats import is_data_file
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote import huggingface
from lightning_llm.data.sources.remote.backend import require_safe_name
from lightning_llm.data.sources.remote.transfer import download
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, import_extra, one_line, suggestion

_ALL = -1
_ROWS_AT_ONCE = 1000
_NOT_OF_THE_FORMAT = ("name", "version", "data_dir", "data_files", "description", "features")


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    _datasets()  # A missing extra is named before the Hub is asked anything.
    commit = huggingface.current_commit(source)
    builder, split = _builder(source, commit), source.split or "train"
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise UserError(f"{source} has no split {split}.{suggestion(split, splits)} It has: {', '.join(splits)}.")
    # An archive holds its records together with their metadata, so `datasets` can convert it alone.
    if builder.name.endswith("folder") and not all(url.lower().endswith(".zip") for url in splits[split]):
        raise UserError(f"{source} keeps each record in a file of its own. Download it, and give its metadata file.")
    keys = [url.partition(f"@{commit}/")[2] for url in splits[split]]
    listed = {
        file.key: file
        for file in huggingface.files_under(source, commit, posixpath.commonpath(map(posixpath.dirname, keys)))
    }
    plain = builder.name in ("parquet", "json") and not any(
        getattr(builder.config, option, None) for option in ("field", "filters", "columns")
    )
    files: list[RemoteFile] = []
    arguments = _arguments_of(builder)
    left = source.max_records
    for file in (listed[key] for key in keys):
        require_safe_name(file)
        count = 0 if left is None else _count(file, arguments, builder.name == "parquet" and plain)
        if left is not None and left <= count:
            return [*files, _streamed(file, arguments, left, int(file.size * left / count) + 1)]
        files.append(file if plain and is_data_file(file.key) else _streamed(file, arguments, _ALL, file.size))
        left = None if left is None else left - count
    return files


def fetch(file: RemoteFile, folder: Path) -> Path:
    if file.streamed_records is None:
        return huggingface.fetch(file, folder)
    path = folder / "stream.parquet"
    where = _url(file)
    if file.builder and file.streamed_records == _ALL:
        where = glob.escape(str(download(replace(file, streamed_records=None), folder / "whole", huggingface)))
    tables = _tables(file.builder or _arguments_of(_builder(file.source, file.revision)), where, file.streamed_records)
    if (first := next(tables, None)) is None:
        raise UserError(f"{file.name} holds no record.")
    with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
    return path


def _datasets() -> Any:
    return import_extra("datasets", "datasets", "A Hub dataset by name")


def _builder(source: Source, commit: str) -> Any:
    datasets = _datasets()
    name = f"hf://datasets/{huggingface.repository(source)}"
    try:
        return datasets.load_dataset_builder(name, source.config, revision=commit)
    except (ValueError, RuntimeError, datasets.exceptions.DataFilesNotFoundError) as error:
        raise UserError(f"{source}: {one_line(error, 600)}") from None


def _arguments_of(builder: Any) -> dict[str, Any]:
    """The format, with the options that the dataset's card sets for it, such as a CSV file's separator."""
    chosen, defaults = vars(builder.config), vars(type(builder.config)())
    options = {name: chosen[name] for name in defaults.keys() - _NOT_OF_THE_FORMAT if chosen[name] != defaults[name]}
    return {"path": builder.name, **options}


def _streamed(file: RemoteFile, arguments: dict[str, Any], records: int, size: int) -> RemoteFile:
    name = file.name if file.name.endswith(".parquet") else f"{file.name}.parquet"
    return replace(file, name=name, size=size, streamed_records=records, builder=arguments)


def _url(file: RemoteFile) -> str:
    return f"hf://datasets/{huggingface.repository(file.source)}@{file.revision}/{file.key}"


def _count(file: RemoteFile, arguments: dict[str, Any], from_footer: bool) -> int:
    if not from_footer:
        return sum(table.num_rows for table in _tables(arguments, _url(file), _ALL))
    with HfFileSystem().open(_url(file), block_size=1 << 16) as remote:
        return int(pq.read_metadata(remote).num_rows)


def _tables(arguments: dict[str, Any], where: str, records: int) -> Iterator[Any]:
    stream = _datasets().load_dataset_builder(**arguments, data_files=[where]).as_streaming_dataset("train")
    stream = stream if records == _ALL else stream.take(records)
    yield from (stream.with_format("arrow").iter(_ROWS_AT_ONCE))
