"""From shards to prepared shards, once for each cache folder."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_llm.console import Meter
from lightning_llm.data.atomic import remove
from lightning_llm.data.cache.building import Built, build, folder_of, reader_of, stored_reader
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.leases import Hold
from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.cache.references import are_unchanged
from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.encoding import Encoder, RefersToFiles
from lightning_llm.data.formats import Reader, SkipsAhead, file_kind
from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.sources.files import DataFile, LocalFile, RemoteFile, extent_of
from lightning_llm.data.sources.remote.transfer import download
from lightning_llm.data.sources.source import limits_of, reading_of, transform_of
from lightning_llm.data.threads import map_in_threads

_DOWNLOADS_AT_ONCE = 8
# Reading a shard alone may mean skipping what lies before it. Beyond this many skips of a stretch, one pass is faster.
_MOST_SKIPS = 4
# A cache this many times a file has room for it beside the others that are in use.
_ROOM_FOR_ONE_PASS = 200
_READERS_KEPT = 64


class Preparer:
    """Opens shards, and prepares those that the cache lacks."""

    def __init__(self, encoder: Encoder, cache: Cache, screen: Screen | None = None) -> None:
        self.encoder = encoder
        self.screen = screen
        self.cache = cache
        self.measured: dict[int, tuple[float, int]] = {}
        """The stored and the prepared size of each shard that was met, by its number."""
        self._file_keys: dict[int, str] = {}
        self._alone: dict[int, bool] = {}
        self._readers: dict[int, Reader] = {}
        self._references_checked: set[str] = set()

    def hold(self, shards: Sequence[Shard]) -> Hold:
        """Keep these shards in the cache, also if they are prepared only later."""
        return self.cache.evictor.hold([self._key(shard, shard.index) for shard in shards])

    def open(self, shards: Sequence[Shard]) -> list[PreparedShard]:
        """The shards, prepared. They stay in the cache for as long as one of them is referred to."""
        hold = self.hold(shards)
        ready = dict(self.each(shards))
        for prepared in ready.values():
            # Deleting a mapped file would free no space.
            prepared.hold = hold
        return [ready[shard.number] for shard in shards]

    def each(self, shards: Sequence[Shard]) -> Iterator[tuple[int, PreparedShard]]:
        """Each shard's number and content, as it becomes ready.

        Processes that want the same shards divide the work: each first takes those that no other has begun.
        """
        missing = deque[tuple[Shard, bool]]()
        for shard in shards:
            if (found := self.cached(shard)) is None:
                missing.append((shard, False))
            else:
                yield shard.number, found
        if not missing:
            return
        with Meter("Preparing data") as meter:
            while missing:
                shard, wait = missing.popleft()
                if (found := self.prepare(shard, wait=wait)) is None:
                    missing.append((shard, True))
                else:
                    meter.update(1 - len(missing) / len(shards))
                    yield shard.number, found

    def cached(self, shard: Shard) -> PreparedShard | None:
        key = self._key(shard, shard.index)
        if (table := self.cache.get(key)) is None or not self._references_hold(key):
            return None
        self.measured[shard.number] = shard.size, table.nbytes
        return PreparedShard(table, [file.name for file in shard.files])

    def seems_cached(self, shard: Shard) -> bool:
        """Whether its entry is there. Unlike `cached`, this does not read it."""
        return self.cache.use(f"{self._key(shard, shard.index)}.arrow").exists()

    def prepare(self, shard: Shard, *, wait: bool) -> PreparedShard | None:
        """Encode a shard into the cache. Gives None if another process is at it and `wait` is off."""
        only = shard.index if self.is_read_alone(shard) else None
        with self.cache.lock(self._key(shard, only), wait=wait) as held:
            if not held:
                return None
            if (found := self.cached(shard)) is not None:
                return found
            with self._on_disk(shard.files) as paths:
                readers = (self._reader(shard, path, file) for path, file in zip(paths, shard.files, strict=True))
                for built in build(shard, self.encoder, self.screen, readers, only):
                    self._store(shard, built)
            return self.cached(shard)

    def is_read_alone(self, shard: Shard) -> bool:
        """A file that must be fetched, or can only be read from its start, gives all of its shards in one pass."""
        file = shard.files[0]
        if shard.count == 1 or isinstance(file, RemoteFile):
            return shard.count == 1
        if shard.first_of_file not in self._alone:
            file.require_unchanged()
            stored = stored_reader(shard.source, self.encoder, Path(file.path), file, None)
            is_slow = isinstance(stored, SkipsAhead) and shard.count > _MOST_SKIPS * stored.starts
            can_seek = stored.seekable and self._reader(shard, Path(file.path), file).seekable
            self._alone[shard.first_of_file] = can_seek and not (is_slow and self._has_room_for(file))
        return self._alone[shard.first_of_file]

    def read_with_others(self, shards: Sequence[Shard]) -> list[Shard]:
        """Those that come from a pass over their whole file, which should not be needed twice."""
        return [shard for shard in shards if not self.is_read_alone(shard)]

    def has_met_whole_files(self) -> bool:
        """Whether a local file has turned out to be read in one pass."""
        return not all(self._alone.values())

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_readers": {}}

    def _has_room_for(self, file: DataFile) -> bool:
        with self.cache.writing():
            return extent_of(file) * _ROOM_FOR_ONE_PASS < self.cache.evictor.limit()

    def _reader(self, shard: Shard, path: Path, file: DataFile) -> Reader:
        """That of a large local file is kept, since making one takes as long as reading a small shard."""
        if shard.count == 1 or isinstance(file, RemoteFile):
            return reader_of(shard, self.encoder, path, file)
        if shard.first_of_file not in self._readers:
            if len(self._readers) == _READERS_KEPT:
                del self._readers[next(iter(self._readers))]
            index = self.cache.folder / "digests" / f"{digest(file.stamp)}.lines"
            self._readers[shard.first_of_file] = reader_of(shard, self.encoder, path, file, index)
        return self._readers[shard.first_of_file]

    def _key(self, shard: Shard, part: int | None) -> str:
        first = shard.first_of_file
        if first not in self._file_keys:
            content, kinds = self.cache.content_digest(shard.files), [file_kind(file.name) for file in shard.files]
            folders = list(map(folder_of, shard.files)) if isinstance(self.encoder, RefersToFiles) else None
            how = reading_of(shard.source), limits_of(shard.source), transform_of(shard.source)
            kinds += [file.manifest.key for file in shard.files if file.manifest]
            kinds += [self.screen.key] if self.screen else []
            self._file_keys[first] = digest(content, kinds, folders, shard.count, *how, self.encoder.key)
        return f"{self._file_keys[first]}-{part}"

    def _references_hold(self, key: str) -> bool:
        if isinstance(self.encoder, RefersToFiles) and key not in self._references_checked:
            table = self.cache.get(f"{key}.references")
            if table is None or not are_unchanged(table):
                return False
            self._references_checked.add(key)
        return True

    def _store(self, shard: Shard, built: Built) -> None:
        _require_unchanged(shard.files)
        key = self._key(shard, built.part)
        if self.cache.get(key) is not None and self._references_hold(key):
            return
        self.measured[shard.first_of_file + built.part] = shard.size, built.table.nbytes
        # First, so that a kill cannot leave new references beside an outdated table.
        remove(self.cache.use(f"{key}.arrow"))
        if isinstance(self.encoder, RefersToFiles):
            self.cache.put(f"{key}.references", built.references.table())
            self._references_checked.add(key)
        self.cache.put(key, built.table)

    @contextmanager
    def _on_disk(self, files: Sequence[DataFile]) -> Iterator[list[Path]]:
        """Local paths of the files, downloading remote ones. Downloads are deleted when the block ends."""
        _require_unchanged(files)
        if all(isinstance(file, LocalFile) for file in files):
            yield [Path(file.path) for file in files if isinstance(file, LocalFile)]
            return
        with self.cache.writing(), self.cache.evictor.room(download_size(files), download=True) as folder:

            def path_of(number: int) -> Path:
                file = files[number]
                return Path(file.path) if isinstance(file, LocalFile) else download(file, folder / str(number))

            yield map_in_threads(path_of, range(len(files)), _DOWNLOADS_AT_ONCE)


def download_size(files: Sequence[DataFile]) -> int:
    """The disk space that downloads need, with room for a client's notes and for a stream to beat its estimate."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    return sum(file.size * (1 if file.streamed_records is None else 3) + 500 for file in remote)


def _require_unchanged(files: Sequence[DataFile]) -> None:
    for file in files:
        if isinstance(file, LocalFile):
            file.require_unchanged()
