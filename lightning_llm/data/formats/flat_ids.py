"""One flat array of token ids, split into documents, and the .npy files that hold one."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from lightning_llm.data.formats.records import Record, Shards
from lightning_llm.data.formats.stored import StoredFile
from lightning_llm.errors import UserError

BLOCK = 1 << 20


class Block(NamedTuple):
    """`BLOCK` ids from a multiple of `BLOCK`, or the last few."""

    first: int
    """The index of its first id."""
    ids: NDArray[np.integer[Any]]
    offsets: range
    """Where the block lies, in the unit that the file's shards are measured in."""


def documents(blocks: Iterable[Block], separator: int | None, shards: Shards) -> Iterator[Record]:
    """The wanted documents, each with its separator. The position is that of its first id.

    A block without a separator ends a document too. That bounds a document's size by a rule that a reader can
    apply from any block on.
    """
    parts: list[NDArray[np.integer[Any]]] = []
    offset = position = 0
    for first, ids, offsets in blocks:
        ends = [] if separator is None else (np.flatnonzero(ids == separator) + 1).tolist()
        ends = ends or [len(ids)]
        for start, end in zip([0, *ends], [*ends, None], strict=True):
            if start == len(ids):
                break
            if not parts:
                offset, position = offsets.start + len(offsets) * start // len(ids), first + start + 1
                if offset >= shards.stop:
                    return
            parts.append(ids[start:end])
            if end is not None:
                if offset >= shards.start:
                    yield Record(shards.of(offset), position, np.concatenate(parts))
                parts = []
    if parts and offset >= shards.start:
        yield Record(shards.of(offset), position, np.concatenate(parts))


class NpyReader:
    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self.seekable = stored.compression is None
        with stored.open() as file:
            self._length, self._dtype = self._read_header(file)
            if self.seekable and file.tell() + self._length * self._dtype.itemsize > stored.size():
                raise self._cut()

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        shards = Shards(count, only, lambda: self._length)
        # The id before the shard tells whether a document begins with it.
        first = max(shards.start - 1, 0) // BLOCK * BLOCK if self.seekable else 0
        return documents(self._blocks(first), self._stored.options.separator, shards)

    def _blocks(self, first: int) -> Iterator[Block]:
        with self._stored.open() as file:
            self._read_header(file)
            if first:
                file.seek(file.tell() + first * self._dtype.itemsize)
            for start in range(first, self._length, BLOCK):
                indices = range(start, min(start + BLOCK, self._length))
                data = file.read(len(indices) * self._dtype.itemsize)
                if len(data) < len(indices) * self._dtype.itemsize:
                    raise self._cut()
                ids = np.frombuffer(data, self._dtype).astype(self._dtype.newbyteorder("="), copy=False)
                yield Block(start, ids, indices)
            # Reading on to the end also makes a decompressor verify its checksum.
            if file.read(1):
                raise self._stored.fault("holds more than one array. Save the ids as one flat array.")

    def _read_header(self, file: BinaryIO) -> tuple[int, np.dtype[Any]]:
        try:
            with warnings.catch_warnings(action="ignore"):
                read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, _, dtype = read(file)
        except UserError:
            raise
        except Exception as error:  # NumPy passes on whatever Python's own parser raises.
            raise self._stored.damaged("npy", error) from error
        if dtype.kind not in "iu" or len(shape) != 1 or shape[0] < 0:
            raise self._stored.fault(
                f"holds an array of {dtype.name} with shape {shape}. Save the ids as one flat array of integers."
            )
        return shape[0], dtype

    def _cut(self) -> UserError:
        return self._stored.damaged("npy", f"it ends before its {self._length:,} ids do")
