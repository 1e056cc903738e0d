"""The folder of prepared shards, shared by every rank and run that points at it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pyarrow as pa
import xxhash

from lightning_llm.data.atomic import atomic
from lightning_llm.data.cache.eviction import Evictor
from lightning_llm.data.cache.leases import advisory_lock
from lightning_llm.data.cache.prepared import read_table, serialise
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.files import DataFile, LocalFile, MemoryFile
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError

FORMAT_VERSION = 1
# Reading a larger file just to name it would hold up the first step, so its place and times name it instead.
_LARGEST_HASHED_FILE = 4_000_000_000


def default_folder() -> Path:
    if chosen := os.environ.get("LIGHTNING_LLM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_llm"


class Cache:
    """Tables by key, within a limit in bytes, in a subfolder for each format version."""

    def __init__(self, folder: str | os.PathLike[str] | None, limit: int | None = None) -> None:
        self.folder = expand_home(folder or default_folder()).resolve() / f"v{FORMAT_VERSION}"
        self.evictor = Evictor(self.folder, limit)

    def get(self, key: str) -> pa.RecordBatch | None:
        return read_table(self.use(f"{key}.arrow"))

    def put(self, key: str, table: pa.RecordBatch) -> None:
        buffers = serialise(table)
        with self.writing(), self.evictor.room(sum(map(len, buffers))) as partial:
            with partial.open("wb") as file:
                file.writelines(buffers)
            self.adopt(partial, f"{key}.arrow")

    def use(self, name: str) -> Path:
        """The path of an entry. If it is there, it becomes the last to be evicted."""
        path = self.folder / "entries" / name
        with suppress(OSError):
            os.utime(path)
        return path

    def adopt(self, finished: Path, name: str) -> Path:
        """Make an entry of a file for which room was claimed."""
        (self.folder / "entries").mkdir(exist_ok=True)
        return finished.replace(self.folder / "entries" / name)

    @contextmanager
    def lock(self, key: str, *, wait: bool = True, stalls: bool = True) -> Iterator[bool]:
        """Yields False if another process holds it and `wait` is off. `stalls` is as for `Evictor.room`."""
        # Keys share 4,096 lock files, which then never need deleting.
        path = self.folder / "locks" / digest(key)[:3]
        with ExitStack() as stack:
            held = stack.enter_context(advisory_lock(path, wait=False))
            if wait and not held:
                with self.evictor.stalled() if stalls else nullcontext():
                    held = stack.enter_context(advisory_lock(path))
            yield held

    def content_digest(self, files: Sequence[DataFile]) -> str:
        """A digest of the files' bytes. For local files it is remembered while their sizes and times stay the same."""
        stamps = digest([file.stamp for file in files])
        if not any(isinstance(file, LocalFile) for file in files):
            return stamps
        note = self.folder / "digests" / stamps
        if note.is_file() and len(remembered := note.read_text(errors="replace")) == len(stamps):
            return remembered
        content = digest([_file_digest(file) if isinstance(file, LocalFile) else file.stamp for file in files])
        with suppress(OSError), atomic(note) as partial:
            partial.write_text(content)
        return content

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a failure to write."""
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The cache in {self.folder.parent} cannot be written: {error.strerror}. "
                "Make room there, lower cache_limit, or set cache_dir to another folder."
            ) from error


def _file_digest(file: LocalFile) -> str:
    file.require_unchanged()
    if isinstance(file, MemoryFile) or file.size > _LARGEST_HASHED_FILE:
        return digest(file.stamp)
    hasher = xxhash.xxh3_128()
    try:
        with Path(file.path).open("rb") as handle:
            while block := handle.read(1 << 20):
                hasher.update(block)
    except OSError as error:
        raise UserError(f"{file.name} cannot be read: {error.strerror}.") from error
    return hasher.hexdigest()
