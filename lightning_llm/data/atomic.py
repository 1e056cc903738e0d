"""Writing so that a reader, or a process killed at any moment, never leaves or meets half a result."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"
INSIDE = "lightning_llm"
"""The name for a partial folder whose files will move up into the folder around it."""


def partial_name(path: Path) -> Path:
    """A name beside `path` that no other process picks."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{PARTIAL}")


def published_name(path: Path) -> Path:
    """The final name of a partial file or folder, also of one that was named after another partial one."""
    found = re.fullmatch(rf"\.(.+)\.\w{{12}}\{PARTIAL}", path.name)
    if found is None:
        return path
    return path.parent if found[1] == INSIDE else published_name(path.with_name(found[1]))


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a name to write a file or a folder under. It becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def publish(partial: Path, path: Path) -> None:
    """Rename into place. A folder cannot replace another in one move, so `recover` mends a kill between the two."""
    if path.is_dir():
        remove(_aside(path))
        path.rename(_aside(path))
    try:
        partial.replace(path)
    except BaseException:
        if _aside(path).exists() and not path.exists():
            _aside(path).rename(path)
        raise
    remove(_aside(path))


def recover(folder: Path) -> None:
    """Clear up after a writer that was killed. Only for a folder that no live process writes to."""
    for leftover in folder.glob(f".*{PARTIAL}"):
        remove(leftover)
    for aside in folder.glob(".*.replaced"):
        path = aside.with_name(aside.name[1:].removesuffix(".replaced"))
        if path.exists():
            remove(aside)
        else:
            aside.rename(path)


def flush_to_disk(path: Path) -> None:
    """Make a file, or a folder's files, outlast a power cut."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file() and not file.is_symlink():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")
