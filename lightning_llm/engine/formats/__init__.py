"""Readers that turn a file into records, in bounded memory and in any number of shards."""

import re
from collections.abc import Callable
from pathlib import Path

from lightning_llm.engine.formats.delimited import DelimitedReader
from lightning_llm.engine.formats.flat_ids import NpyReader
from lightning_llm.engine.formats.json_files import JsonReader
from lightning_llm.engine.formats.parquet import ParquetReader
from lightning_llm.engine.formats.pickles import PickleReader
from lightning_llm.engine.formats.plain_text import TextReader
from lightning_llm.engine.formats.records import Malformed, Reader, ReadOptions, Record, SampleBy, place
from lightning_llm.engine.formats.stored import StoredFile
from lightning_llm.engine.formats.webdataset import TarReader
from lightning_llm.errors import UserError

__all__ = [
    "Malformed",
    "ReadOptions",
    "Reader",
    "Record",
    "SampleBy",
    "file_kind",
    "is_data_file",
    "open_reader",
    "place",
]

_READERS: dict[str, Callable[[StoredFile], Reader]] = {
    ".jsonl": JsonReader,
    ".ndjson": JsonReader,
    ".json": JsonReader,
    ".txt": TextReader,
    ".text": TextReader,
    ".md": TextReader,
    ".csv": DelimitedReader,
    ".tsv": DelimitedReader,
    ".tar": TarReader,
    ".tgz": TarReader,
    ".parquet": ParquetReader,
    ".npy": NpyReader,
    ".pkl": PickleReader,
    ".pickle": PickleReader,
}
_EXTENSIONS = re.compile(r"(\.[^./\\]+?)?(\.gz|\.zst)?\Z")
_PAPERWORK = re.compile(r"(readme|licen[cs]e|copying)([-_.].*)?\.te?xt")


def file_kind(name: str) -> str:
    """The extensions that say how a file is read, in lower case, such as `.jsonl.gz`."""
    found = _EXTENSIONS.search(name.lower())
    return found.group() if found else ""


def is_data_file(name: str) -> bool:
    """Whether a file that is found in a folder or by a glob is taken as data. Markdown has to be named."""
    base = re.split(r"[/\\]", name.lower())[-1]
    if base.startswith(".") or _PAPERWORK.match(base):
        return False
    return _format(name) in _READERS.keys() - {".md"}


def open_reader(path: Path, name: str, options: ReadOptions) -> Reader:
    """The reader of the file at `path`. `name` gives the format, and is what messages call the file."""
    reader = _READERS.get(_format(name))
    if reader is None:
        raise UserError(
            f"{name}: the extension is not one of {', '.join(_READERS)}. All but .parquet may also end in .gz or .zst."
        )
    return reader(StoredFile(path, name, options))


def _format(name: str) -> str:
    kind = file_kind(name)
    return kind if kind.startswith(".parquet") else kind.removesuffix(".gz").removesuffix(".zst")
