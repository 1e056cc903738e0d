"""Readers that turn a file into records, in bounded memory and in any number of shards."""

import re
from collections.abc import Callable
from pathlib import Path

from lightning_llm.data.formats.delimited import DelimitedReader
from lightning_llm.data.formats.flat_ids import NpyReader
from lightning_llm.data.formats.json_files import JsonReader
from lightning_llm.data.formats.lines import whole_text
from lightning_llm.data.formats.parquet import ParquetReader
from lightning_llm.data.formats.pickles import PickleReader
from lightning_llm.data.formats.plain_text import TextReader
from lightning_llm.data.formats.records import Malformed, Reader, ReadOptions, Record, SampleBy, SkipsAhead, place
from lightning_llm.data.formats.stored import StoredFile, stand_in
from lightning_llm.data.formats.webdataset import TarReader
from lightning_llm.errors import UserError

__all__ = [
    "Malformed",
    "ReadOptions",
    "Reader",
    "Record",
    "SampleBy",
    "SkipsAhead",
    "file_kind",
    "is_data_file",
    "is_packed",
    "is_paperwork",
    "is_plain_text",
    "open_reader",
    "place",
    "read_text",
    "stand_in",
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
# Office keeps a lock file, `~$name`, beside one that is open.
_PAPERWORK = re.compile(r"\.|~\$|((readme|licen[cs]e|copying)([-_.].*)?\.(te?xt|md)|dataset_infos?\.json)\Z")


def file_kind(name: str) -> str:
    """The extensions that say how a file is read, in lower case, such as `.jsonl.gz`."""
    found = _EXTENSIONS.search(name.lower())
    return found.group() if found else ""


def is_data_file(name: str) -> bool:
    """Whether a file that is found in a folder or by a glob is taken as data. Markdown has to be named."""
    return not is_paperwork(name) and _format(name) in _READERS.keys() - {".md"}


def is_packed(name: str) -> bool:
    """Whether a file is compressed as a whole."""
    return file_kind(name).endswith((".gz", ".zst", ".tgz"))


def is_plain_text(name: str) -> bool:
    return _READERS.get(_format(name)) is TextReader


def is_paperwork(name: str) -> bool:
    """Whether a file is passed over even by a glob that names its extension."""
    return _PAPERWORK.match(re.split(r"[/\\]", name.lower())[-1]) is not None


def open_reader(path: Path, name: str, options: ReadOptions) -> Reader:
    """The reader of the file at `path`. `name` gives the format, and is what messages call the file."""
    reader = _READERS.get(_format(name))
    if reader is None:
        raise UserError(
            f"{name}: the extension is not one of {', '.join(_READERS)}. All but .parquet may also end in .gz or .zst."
        )
    return reader(StoredFile(path, name, options))


def read_text(path: Path) -> str:
    """A small file that a person wrote, such as a config, with any byte-order mark and any line ends."""
    return whole_text(StoredFile(path, str(path), ReadOptions()))


def _format(name: str) -> str:
    kind = file_kind(name)
    return kind if kind.startswith(".parquet") else kind.removesuffix(".gz").removesuffix(".zst")
