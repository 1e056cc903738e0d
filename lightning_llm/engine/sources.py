"""What to read: a source with its options, and the files that it names."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from lightning_llm.engine.demo import demo_file
from lightning_llm.engine.formats import SampleBy, is_data_file
from lightning_llm.errors import UserError


@dataclass(frozen=True)
class Source:
    """One input with its options.

    Args:
        path: A file, a folder (searched at any depth), a glob, or `demo://text`.
        name: What reports and metrics call this source. Default: the end of its path.
        text_field: The field that holds the text. Default: `text`, else `content`.
        encoding: Of text and JSON files that are not in UTF-8, such as `gb18030`.
        sample_by: What one record of a plain text file is: the whole `document`, a `paragraph` or a `line`.
    """

    path: str
    name: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    sample_by: SampleBy = "document"

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.fspath(self.path))
        if self.sample_by not in get_args(SampleBy):
            raise UserError(f"{self.path}: sample_by is {self.sample_by!r}, not document, paragraph or line.")

    @property
    def reading(self) -> tuple[object, ...]:
        """The options that decide which records a file gives."""
        return self.text_field, self.encoding, self.sample_by


Sources = str | Source | Path | Sequence[str | Source | Path]


@dataclass(frozen=True)
class DataFile:
    """A file as it was when its source was listed."""

    name: str
    size: int
    path: str
    modified: int
    changed: int
    """The inode's change time, which a program that restores `modified` cannot set back."""

    @classmethod
    def at(cls, path: Path, name: str | None = None) -> "DataFile":
        stat = path.stat()
        return cls(name or str(path), stat.st_size, str(path.resolve()), stat.st_mtime_ns, stat.st_ctime_ns)

    def require_unchanged(self) -> None:
        try:
            now = DataFile.at(Path(self.path))
        except OSError as error:
            raise UserError(f"{self.name} can no longer be read: {error.strerror}.") from error
        if (now.size, now.modified) != (self.size, self.modified):
            raise UserError(f"{self.name} changed while it was in use. Let it be, or start a new run.")


def as_sources(sources: Sources) -> list[Source]:
    items = [sources] if isinstance(sources, str | Source | os.PathLike) else sources
    return [item if isinstance(item, Source) else Source(os.fspath(item)) for item in items]


def labels(sources: Sequence[Source]) -> list[str]:
    """A distinct short name for each source: its own, else the end of its path."""
    names = [source.name or _short_name(source.path) for source in sources]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def list_files(source: Source, demo_folder: Path) -> list[DataFile]:
    """The source's files by name, with `part-9` before `part-10`."""
    scheme, found, rest = source.path.partition("://")
    if found and scheme == "demo":
        return [DataFile.at(demo_file(rest, demo_folder), f"demo://{rest}.jsonl")]
    if found:
        raise UserError(f"{source.path}: {scheme}:// is not a kind of source. Give a file, a folder or a glob.")
    try:
        return [DataFile.at(path) for path in sorted(_local_paths(source.path), key=lambda p: natural_order(str(p)))]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def natural_order(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _short_name(path: str) -> str:
    parts = [part for part in re.split(r"[/\\]", path) if part.strip(".") and not glob.has_magic(part)]
    return parts[-1].lstrip(".").split(".")[0] if parts else "data"


def _local_paths(pattern: str) -> list[Path]:
    # A name that exists is taken literally, so brackets and backslashes in it need no escaping.
    spellings = [Path(spelling).expanduser() for spelling in (pattern, pattern.replace("\\", "/")) if spelling]
    for path in spellings:
        if path.is_file():
            return [path]
        if path.is_dir():
            if files := list(_data_files_under(path)):
                return files
            raise UserError(f"{pattern} holds no JSON, text, Parquet, npy or pickle file.")
    if not glob.has_magic(pattern):
        raise UserError(f"{pattern!r} does not exist. Relative paths start from {Path.cwd()}.")
    if files := _glob(spellings[-1]):
        return files
    raise UserError(f"{pattern} matches no data file. Relative paths start from {Path.cwd()}.")


def _glob(pattern: Path) -> list[Path]:
    base = next(parent for parent in pattern.parents if parent.is_dir())
    matches = [base / name for name in glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)]  # noqa: PTH207
    named_extension = bool(pattern.suffix) and not glob.has_magic(pattern.suffix)
    files = {path for path in matches if path.is_file() and (named_extension or is_data_file(path.name))}
    return list(files.union(*(_data_files_under(path) for path in matches if path.is_dir())))


def _data_files_under(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir() and not path.name.startswith(".") and path.name != "__MACOSX":
            yield from _data_files_under(path)
        elif is_data_file(path.name):
            yield path
