"""What each kind of remote source provides, and what the kinds share."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Protocol

from fsspec.utils import glob_translate

from lightning_llm.data.sources.files import RemoteFile, natural_order
from lightning_llm.data.sources.local import Accept, asks_for
from lightning_llm.data.sources.source import Source, scheme_of
from lightning_llm.errors import UserError


class Backend(Protocol):
    """A module with these functions. Each makes one attempt; `transfer` retries, verifies and explains."""

    def list_files(self, source: Source, accept: Accept) -> list[RemoteFile]: ...

    def fetch(self, file: RemoteFile, folder: Path) -> Path:
        """Download into `folder`, which may hold what an earlier attempt got."""

    def fetch_named(self, beside: RemoteFile, path: str, folder: Path) -> Path:
        """Download a file that was never listed. `path` starts from the folder of `beside`, or is empty for itself."""


class Outside(UserError):
    """A path that leads out of its repository or bucket."""


def key_beside(file: RemoteFile, path: str) -> str:
    """Where `path` leads from the folder of `file`, which must be within the same repository or bucket."""
    key = posixpath.normpath(posixpath.join(posixpath.dirname(file.key), path))
    is_hub = scheme_of(file.source) in ("hf", "ms")
    if key.startswith(("..", "/")) if is_hub else key.partition("/")[0] != file.key.partition("/")[0]:
        raise Outside(f"{file.name} names {path!r}, which points outside its source. It is not fetched.")
    return key


def changed(file: RemoteFile) -> UserError:
    return UserError(f"{file.name} has changed since the run listed it. Put it back, or start a new run.")


def fixed_folder(pattern: str) -> str:
    """The deepest folder that holds all that `pattern` can match, with no slash at its end."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def choose(pattern: str, files: Iterable[RemoteFile], accept: Accept) -> list[RemoteFile]:
    """The files whose key `pattern` names: as a file, as a folder above it, or as a glob of either."""
    pattern, files = pattern.strip("/"), list(files)
    chosen = [file for file in files if file.key.strip("/") == pattern]
    if not chosen:
        matcher = re.compile(glob_translate(pattern or "**"))
        depth = len(PurePosixPath(fixed_folder(pattern + "/")).parts)
        for file in files:
            path = PurePosixPath(file.key.strip("/"))
            if any(part.startswith(".") and part != ".." for part in path.parts[depth:]):
                continue
            within = any(str(above) == pattern or matcher.match(str(above)) for above in (path, *path.parents[:-1]))
            is_named = matcher.match(str(path)) and asks_for(PurePosixPath(pattern), path.name)
            if within and (accept(path.name) or is_named):
                chosen.append(file)
    for file in chosen:
        require_safe_name(file)
    return sorted(chosen, key=lambda file: natural_order(file.key))


def require_safe_name(file: RemoteFile) -> None:
    """A hub's client joins the name to a folder of ours."""
    absolute = scheme_of(file.source) in ("hf", "ms") and re.match(r"[/\\]|\w:", file.key)
    if absolute or ".." in re.split(r"[/\\]", file.key):
        raise UserError(f"{file.source} lists a file named {file.key!r}, which points outside it. It is not fetched.")


def append(path: Path, blocks: Iterable[bytes], file: RemoteFile) -> Path:
    """Add to a download, but never beyond the size that the cache has made room for."""
    with path.open("ab") as target:
        for block in blocks:
            if target.tell() + len(block) > file.size:
                raise changed(file)
            target.write(block)
    if path.stat().st_size < file.size:
        raise ConnectionError(f"the connection closed after {path.stat().st_size:,} of {file.size:,} bytes")
    return path
