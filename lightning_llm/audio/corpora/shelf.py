"""The files of one source, as the layouts of speech look through them."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from lightning_llm.audio import manifests
from lightning_llm.audio.manifests import Folder
from lightning_llm.data.atomic import atomic
from lightning_llm.data.cache.building import reader_of, stored_reader
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.encoding import Changed, Dropped, Encoder
from lightning_llm.data.formats import Malformed, Reader
from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.sources.files import DataFile, LocalFile, RemoteFile
from lightning_llm.data.sources.remote.backend import Outside
from lightning_llm.data.sources.remote.transfer import download, download_named
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError

_FIRST_RECORDS = 8
_DIGEST = ".digest"
_REMOTE_PREFIXES = ("", "../", "../../", "../../../")


class _Fields:
    """All that a reader asks of an encoder."""

    separator = None
    fields = staticmethod(manifests.wanted_fields)


def name_of(file: DataFile) -> str:
    return _place(file).rpartition(_separator(file))[2]


def parent_of(file: DataFile) -> str:
    return _place(file).rpartition(_separator(file))[0] or os.sep


def _separator(file: DataFile) -> str:
    return os.sep if isinstance(file, LocalFile) else "/"


def _place(file: DataFile) -> str:
    return file.listed_at if isinstance(file, LocalFile) else file.name.partition("?")[0]


def first_values(reader: Reader) -> list[Any]:
    """Of the first few records, those that can be read."""
    values = (record.value for record in islice(reader.records(), _FIRST_RECORDS))
    return [value for value in values if not isinstance(value, Malformed | Dropped | Changed)]


class Shelf:
    """What is fetched or derived from the files is kept in the cache's `manifests/`."""

    def __init__(self, source: Source, files: Sequence[DataFile], cache: Cache) -> None:
        self.source, self.cache = source, cache
        self.companions: set[str] = set()
        """The names of the files that `beside` has found."""
        self._by_place = {_place(file): file for file in files}

    def local(self, file: DataFile) -> LocalFile:
        if isinstance(file, LocalFile):
            return file
        copy = self.kept(digest(file.stamp), partial(_fetch, partial(download, file)), file.name)
        return replace(copy, manifest=file.manifest)

    def beside(self, file: DataFile, name: str) -> LocalFile | None:
        """A file of the same folder. A remote source is asked for one that it has not listed only if it is one file."""
        if (found := self._by_place.get(place := _place(file).removesuffix(name_of(file)) + name)) is not None:
            self.companions.add(found.name)
            return self.local(found)
        if isinstance(file, LocalFile):
            return LocalFile.at(Path(place)) if Path(place).is_file() else None
        if len(self._by_place) > 1:
            return None
        copy = self.kept(digest(file.stamp, place), partial(_fetch, partial(download_named, file, name)), place)
        return copy if copy.size else None

    def stored(self, file: DataFile) -> Reader:
        own = self.local(file)
        return stored_reader(self.source, cast(Encoder, _Fields()), Path(own.path), own, None)

    def reshaped(self, file: DataFile) -> Reader:
        """With the source's `columns` and `transform`."""
        own = self.local(file)
        return reader_of(Shard(0, self.source, "", (own,)), cast(Encoder, _Fields()), Path(own.path), own)

    def folder(self, file: DataFile, paths: Iterable[str] = ()) -> Folder:
        """The file's own. Kaldi's and Lhotse's `paths` start where their recipe ran, which is sought above it."""
        relative = [path for path in paths if not os.path.isabs(path) and "://" not in path]  # noqa: PTH117
        if isinstance(file, RemoteFile):
            prefix = self.noted((file.stamp, relative), partial(_prefix, file, relative)) if relative else ""
            return Folder.of(file, prefix)
        if not relative:
            return Folder(parent_of(file))
        own = Path(parent_of(file))
        bases = (base for path in relative for base in (own, *own.parents, Path.cwd()) if _exists(base / path))
        return Folder(next(bases, own))

    def noted(self, key: object, find: Callable[[], Any]) -> Any:
        """A plain value that is costly to find."""
        note = self.kept(digest("note", key), lambda path: path.write_text(json.dumps(find())), "")
        return json.loads(Path(note.path).read_bytes())

    def kept(self, key: str, write: Callable[[Path], object], name: str) -> LocalFile:
        """The file that `write` makes, once for each cache folder. Messages call it `name`."""
        if not self._is_intact(path := self.cache.folder / "manifests" / key):
            with self.cache.writing(), self.cache.lock(key):
                if not self._is_intact(path):
                    with atomic(path) as unfinished:
                        write(unfinished)
                    path.with_suffix(_DIGEST).write_text(self.cache.content_digest([LocalFile.at(path)]))
        return replace(LocalFile.at(path, name), is_generated=True)

    def _is_intact(self, path: Path) -> bool:
        with suppress(OSError, UserError):
            return path.with_suffix(_DIGEST).read_bytes() == self.cache.content_digest([LocalFile.at(path)]).encode()
        return False


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path's own raises for a name that is too long.)


def _fetch(fetch: Callable[[Path], Path | None], target: Path) -> None:
    """A file that is not there is kept as an empty one."""
    with TemporaryDirectory(dir=target.parent) as folder:
        if (found := fetch(Path(folder))) is None:
            target.touch()
        else:
            shutil.move(found, target)


def _prefix(file: RemoteFile, paths: Sequence[str]) -> str:
    def holding() -> Iterator[str]:
        for path, prefix in ((path, prefix) for path in paths for prefix in _REMOTE_PREFIXES):
            with suppress(Outside), TemporaryDirectory() as folder:
                if download_named(file, prefix + path, Path(folder)):
                    yield prefix

    return next(holding(), "")
