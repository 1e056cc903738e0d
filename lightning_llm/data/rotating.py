"""Remote files as a plain sequence of local paths."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, wait
from copy import copy
from functools import partial
from pathlib import Path, PurePath
from typing import overload

from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.leases import Hold
from lightning_llm.data.cache.prepare import download_size
from lightning_llm.data.hashing import digest
from lightning_llm.data.sizes import parse_size
from lightning_llm.data.sources.files import DataFile, LocalFile, RemoteFile
from lightning_llm.data.sources.listing import Finder, list_sources
from lightning_llm.data.sources.remote.transfer import download, is_intact
from lightning_llm.data.sources.source import Sources, as_sources
from lightning_llm.data.threads import in_thread


class RotatingFiles(Sequence[Path]):
    """`files[i]` is a verified local path. Asking for it starts fetching the next, and releases the one before.

    A released file may be deleted whenever room is needed. Local files are given as they are, and never deleted.
    `len()` and `names` download nothing.

    Args:
        files: A file, folder, glob, URL or `Source`, or a list of them.
        cache_dir: Where downloads are kept. Default: `$LIGHTNING_LLM_CACHE`, else `~/.cache/lightning_llm`.
        cache_limit: The most disk space to use, such as `50GB`. With room for only one file, none is fetched ahead.
    """

    def __init__(
        self, files: Sources, *, cache_dir: str | os.PathLike[str] | None = None, cache_limit: int | str | None = None
    ) -> None:
        self._cache = Cache(cache_dir, None if cache_limit is None else parse_size("cache_limit", cache_limit))
        listing = list_sources(as_sources(files), self._cache, {}, Finder(_is_visible))
        self._files: list[DataFile] = [file for entry in listing for file in entry.files]
        self._forget()

    def _forget(self) -> None:
        """A copy, or a forked worker, has neither the original's holds nor its thread."""
        self._process: int | None = os.getpid()
        self._holds: list[Hold] = []
        self._ahead: tuple[DataFile, Future[Path]] | None = None

    @property
    def names(self) -> list[str]:
        """Each file's URL or path."""
        return [file.name for file in self._files]

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> "RotatingFiles": ...
    def __getitem__(self, index: int | slice) -> "Path | RotatingFiles":
        if isinstance(index, slice):
            part = copy(self)
            part._files = self._files[index]
            return part
        index = range(len(self))[index]
        if self._process != os.getpid():
            self._forget()
        file, upcoming = self._files[index], self._files[index + 1 : index + 2]
        self._holds = [self._hold(file)]
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            wait([ahead[1]])
        # What failed in the background is tried again here, where its error can be seen.
        path = ahead[1].result() if ahead and ahead[0] == file and not ahead[1].exception() else self._fetch(file)
        for following in upcoming:
            self._holds.append(self._hold(following))
            self._ahead = following, in_thread(partial(self._fetch, following))
        return path

    def __getstate__(self) -> dict[str, object]:
        return {"_cache": self._cache, "_files": self._files, "_process": None}

    def _hold(self, file: DataFile) -> Hold:
        return self._cache.evictor.hold([digest(file.stamp)])

    def _fetch(self, file: DataFile) -> Path:
        return Path(file.path) if isinstance(file, LocalFile) else self._download(file)

    def _download(self, file: RemoteFile) -> Path:
        key = digest(file.stamp)
        name = key + "." + re.sub(r"[^\w.-]", "_", PurePath(file.name).name)[-60:]
        with self._cache.lock(key, stalls=False), self._cache.writing():
            if (path := self._cache.use(name)).exists() and is_intact(path, file):
                return path
            with self._cache.evictor.room(download_size([file]), download=True, stalls=False) as folder:
                return self._cache.adopt(download(file, folder), name)


def _is_visible(name: str) -> bool:
    return not name.startswith(".")
