"""Listing a file, a folder or a glob on this machine."""

import glob
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PurePath

from lightning_llm.data.formats import is_paperwork
from lightning_llm.data.sources.files import LocalFile, natural_order
from lightning_llm.errors import UserError

Accept = Callable[[str], bool]
"""Whether a file that was found, rather than named, is wanted."""


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this takes a name such as `~old.jsonl` for a file's name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def list_local(pattern: str, accept: Accept) -> list[LocalFile]:
    try:
        paths, resolve = sorted(_paths(pattern, accept), key=lambda p: natural_order(str(p))), cache(os.path.realpath)
        return [LocalFile.at(path, resolve=resolve) for path in paths]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def asks_for(pattern: PurePath, name: str) -> bool:
    """Whether a glob wants a file that it matches, whatever its format. `*.txt` does not mean a README."""
    names_extension = bool(pattern.suffix) and not glob.has_magic(pattern.suffix)
    return names_extension and (is_paperwork(pattern.name) or not is_paperwork(name))


def _paths(pattern: str, accept: Accept) -> list[Path]:
    # A name that exists is taken literally, so brackets and backslashes in it need no escaping.
    spellings = [expand_home(spelling) for spelling in (pattern, pattern.replace("\\", "/")) if spelling]
    for path in spellings:
        if path.is_file():
            return [path]
        if path.is_dir():
            if files := list(_files_under(path, accept)):
                return files
            raise UserError(f"{pattern} holds no JSON, text, CSV, Parquet, npy, pickle or tar file.")
    if files := _glob(spellings[-1], accept) if spellings else []:
        return files
    if any(path.exists() for path in spellings):
        raise UserError(f"{pattern} is a pipe or a device, but data is read more than once. Save it as a file.")
    if "/" not in pattern and len(pattern.split()) > 2:
        raise UserError(f"{pattern[:80]!r} does not exist. To train on a list of texts, give Source(texts).")
    if not {"*", "?"} & set(pattern):
        raise UserError(f"{pattern!r} does not exist. Relative paths start from {Path.cwd()}.")
    raise UserError(f"{pattern} matches no data file. Relative paths start from {Path.cwd()}.")


def _glob(pattern: Path, accept: Accept) -> list[Path]:
    base = next(parent for parent in pattern.parents if parent.is_dir())
    matches = [base / name for name in glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)]  # noqa: PTH207
    files = {path for path in matches if path.is_file() and (accept(path.name) or asks_for(pattern, path.name))}
    return list(files.union(*(_files_under(path, accept) for path in matches if path.is_dir())))


def _files_under(folder: Path, accept: Accept, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A link back to a folder `above` is not followed. A broken link is listed, so that it gets a message."""
    if (real := folder.resolve()) in above:
        return
    # A folder's entries say what kind each is, which saves a call for each of a million files.
    for entry in list(os.scandir(folder)):
        if entry.is_dir() and not entry.name.startswith(".") and entry.name != "__MACOSX":
            yield from _files_under(folder / entry.name, accept, (*above, real))
        elif accept(entry.name) and (entry.is_file() or not Path(entry).exists()):
            yield folder / entry.name
