"""The ledger's files: for each shard, the documents that were new in it. A file is never rewritten."""

import mmap
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from lightning_llm.data.atomic import atomic, flush_to_disk
from lightning_llm.data.cleaning.minhash import PLACES
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.formats import place

NEAR = np.dtype(
    [
        ("signature", "u1", PLACES),
        ("partner", "<i8"),
        ("position", "<i8"),
        ("file", "<u4"),
        ("row", "<u4"),
        ("similarity", "<f4"),
    ]
)
"""What `near` keeps of a document. `partner` is the `reference` of an earlier one that it is like, or -1."""

_BYTES_A_HASH = 12
_NAME = re.compile(r"(\d+)-(\d+)-(\w*)-(\d+)(?:-(\d+))?(?:\.(\w+))?\.hashes")

Branches = Sequence[tuple[int, str]]
"""For each change of the mix, the number of entries before it, and a name for what follows."""


def branch_of(ordinal: int, branches: Branches) -> str:
    """A run that is resumed with another mix meets other shards than it had begun to, so their files lie apart."""
    return next((name for first, name in reversed(branches) if first <= ordinal), "")


def reference(ordinal: int) -> int:
    """That of an entry's first document. The others follow, and those of later entries are larger."""
    return ordinal << 32


class Content(NamedTuple):
    """Documents in the order of their hashes."""

    hashes: Hashes
    near: NDArray[Any] = np.empty(0, NEAR)
    names: bytes | memoryview = b""
    """The shard's files as JSON, if there is `near`."""

    @classmethod
    def with_near(cls, hashes: Hashes, near: NDArray[Any], names: Sequence[str]) -> "Content":
        return cls(hashes, near, orjson.dumps([name.encode(errors="backslashreplace").decode() for name in names]))

    def place(self, index: int) -> str:
        return place(orjson.loads(self.names)[self.near["file"][index]], int(self.near["position"][index]))


class Entry(NamedTuple):
    """All of it is in its file's name. A file that is cut short would pass documents off as copies."""

    ordinal: int
    shard: int
    digest: str
    size: int
    more_bytes: int
    branch: str

    @property
    def name(self) -> str:
        more, branch = f"-{self.more_bytes}" if self.more_bytes else "", self.branch and f".{self.branch}"
        return f"{self.ordinal}-{self.shard}-{self.digest}-{self.size}{more}{branch}.hashes"

    def read(self, folder: Path) -> Content:
        size, start = self.size, self.size * _BYTES_A_HASH
        with (folder / self.name).open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
        hashes = Hashes(np.frombuffer(data, "<u8", size), np.frombuffer(data, "<u4", size, 8 * size))
        near = np.frombuffer(data, NEAR, size if self.more_bytes else 0, start)
        return Content(hashes, near, data[start + near.nbytes :])

    def write(self, folder: Path, content: Content) -> None:
        hashes, near, names = content
        with atomic(folder / self.name) as partial:
            partial.write_bytes(b"".join([hashes.high.tobytes(), hashes.low.tobytes(), near.tobytes(), names]))
            flush_to_disk(partial)


def entries_in(folder: Path, branches: Branches) -> list[Entry]:
    """Those that are whole, and belong to the run as it has gone."""
    entries = []
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        for file, found in ((file, found) for file in files if (found := _NAME.fullmatch(file.name))):
            entry = Entry(int(found[1]), int(found[2]), found[3], int(found[4]), int(found[5] or 0), found[6] or "")
            is_whole = file.stat().st_size == entry.size * _BYTES_A_HASH + entry.more_bytes
            entries += [entry] if is_whole and entry.branch == branch_of(entry.ordinal, branches) else []
    return entries
