"""The folder of prepared shards, shared by every rank and run that points at it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pyarrow as pa
import xxhash

from lightning_llm.engine.atomic import atomic
from lightning_llm.engine.hashing import digest
from lightning_llm.engine.locks import advisory_lock
from lightning_llm.engine.prepared import read_table, write_table
from lightning_llm.engine.sources import DataFile
from lightning_llm.errors import UserError

FORMAT_VERSION = 1
# Reading a larger file just to name it would hold up the first step, so its place and times name it instead.
_LARGEST_HASHED_FILE = 4_000_000_000


def default_folder() -> Path:
    if chosen := os.environ.get("LIGHTNING_LLM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_llm"


class Cache:
    """Tables by key. Each format version has a subfolder, so versions can share one `cache_dir`."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().resolve() / f"v{FORMAT_VERSION}"

    def get(self, key: str) -> pa.RecordBatch | None:
        return read_table(self._entry(key))

    def put(self, key: str, table: pa.RecordBatch) -> None:
        with self.writing():
            write_table(self._entry(key), table)

    def lock(self, key: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        # Keys share 4,096 lock files, which then never need deleting.
        return advisory_lock(self.folder / "locks" / key[:3], wait=wait)

    def content_digest(self, files: tuple[DataFile, ...]) -> str:
        """Of the files' bytes. It is remembered for as long as their sizes and times stay the same."""
        note = self.folder / "digests" / digest([(f.path, f.size, f.modified, f.changed) for f in files])
        if note.is_file() and len(remembered := note.read_text(errors="replace")) == len(note.name):
            return remembered
        content = digest([_file_digest(file) for file in files])
        with self.writing(), atomic(note) as partial:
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
                "Make room there, or set cache_dir to another folder."
            ) from error

    def _entry(self, key: str) -> Path:
        return self.folder / "shards" / f"{key}.arrow"


def _file_digest(file: DataFile) -> str:
    file.require_unchanged()
    if file.size > _LARGEST_HASHED_FILE:
        return digest(file.path, file.size, file.modified, file.changed)
    hasher = xxhash.xxh3_128()
    try:
        with Path(file.path).open("rb") as handle:
            while block := handle.read(1 << 20):
                hasher.update(block)
    except OSError as error:
        raise UserError(f"{file.name} cannot be read: {error.strerror}.") from error
    return hasher.hexdigest()
