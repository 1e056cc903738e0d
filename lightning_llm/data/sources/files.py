"""A source's files, as they were when it was listed."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from lightning_llm.data.formats import Reader, ReadOptions
from lightning_llm.data.sources.memory import Records
from lightning_llm.data.sources.source import Source, identity_of
from lightning_llm.errors import UserError


class Manifest(NamedTuple):
    """What a task knows of a file whose records stand for larger ones, as a line of text does for a recording."""

    named: int
    """About how many bytes those stand for."""
    folder: str
    """What the paths in it are relative to."""
    open: Callable[[Path, str, ReadOptions], Reader]
    key: str = ""
    """A digest of whatever else decides the records that `open` gives."""


@dataclass(frozen=True)
class LocalFile:
    name: str
    size: int
    path: str
    modified: int
    changed: int
    """The inode's change time, which a program that restores `modified` cannot set back."""
    listed_at: str
    """`path`, but for a link its own place. The files that it names lie beside that, as in a Hub's snapshot."""
    is_generated: bool = False
    """Several processes may each put it in place, always with the same content."""
    manifest: Manifest | None = field(default=None, kw_only=True, compare=False)

    @classmethod
    def at(cls, path: Path, name: str | None = None, resolve: Callable[[str], str] = os.path.realpath) -> "LocalFile":
        """`resolve` is given its folder. A listing of many files remembers the answers."""
        folder, own = os.path.split(path)
        stat, listed_at = path.stat(), os.path.join(resolve(folder), own)  # noqa: PTH118
        real = os.path.realpath(path) if path.is_symlink() else listed_at
        return cls(name or str(path), stat.st_size, real, stat.st_mtime_ns, stat.st_ctime_ns, listed_at)

    @property
    def stamp(self) -> tuple[object, ...]:
        """Differs once the file has been written to."""
        return self.path, self.size, self.modified, self.changed

    def require_unchanged(self) -> None:
        try:
            now = os.stat(self.path)  # noqa: PTH116
        except OSError as error:
            raise UserError(f"{self.name} can no longer be read: {error.strerror}.") from error
        if now.st_size != self.size or (now.st_mtime_ns != self.modified and not self.is_generated):
            raise UserError(f"{self.name} changed while it was in use. Let it be, or start a new run.")


@dataclass(frozen=True)
class MemoryFile(LocalFile):
    """Records in memory. `path` is the digest of their content, and paths in them start from the working folder."""

    records: Records = field(kw_only=True, repr=False, compare=False)

    @property
    def stamp(self) -> tuple[object, ...]:
        return self.path, self.records.fills_nulls

    def require_unchanged(self) -> None:
        """They are a copy, or a table that cannot be written to."""


@dataclass(frozen=True)
class RemoteFile:
    """A listed remote file. Only `source` can hold credentials, so all the rest may be shown and stored."""

    source: Source = field(repr=False)
    name: str
    size: int
    key: str = ""
    """The file's path in the repository or the file system."""
    revision: str = ""
    checksum: str = ""
    """`sha256:`, `md5:` or `git:` and the digest, if the source gives one."""
    version: str = ""
    """Whatever else changes with the content, such as an ETag."""
    streamed_records: int | None = None
    """How many records to take (-1 for all) of a file that `datasets` converts. `size` is then an estimate."""
    builder: dict[str, Any] | None = None
    """The arguments with which `datasets` reads a converted file. Finding them takes several calls to the Hub."""
    manifest: Manifest | None = field(default=None, kw_only=True, compare=False)

    @property
    def stamp(self) -> tuple[object, ...]:
        content = self.checksum or (identity_of(self.source), self.name, self.version)
        return content, self.size, self.streamed_records, self.builder


DataFile = LocalFile | RemoteFile


def extent_of(file: DataFile) -> int:
    """What a file takes of a window: its own bytes, and those of the files that it names."""
    return file.size + (file.manifest.named if file.manifest else 0)


def name_in_run(file: DataFile) -> str:
    """What a resume knows a file by, wherever it has moved."""
    return file.path if isinstance(file, MemoryFile) else PurePath(file.name).name


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sorting key by which `part-9` comes before `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
