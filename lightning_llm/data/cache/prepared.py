"""A prepared shard: the examples of one shard as a memory-mapped table, and its form on disk.

The file is an Arrow IPC file of one record batch, followed by the 16-byte XXH3 digest of all that comes before.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from lightning_llm.data.atomic import atomic
from lightning_llm.data.cleaning.minhash import PLACES, Signatures
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.encoding import UNHASHED, Columns, Dropped, Example
from lightning_llm.data.formats import Malformed, place
from lightning_llm.data.hashing import Ints
from lightning_llm.data.stats import EXAMPLES_OF_A_REASON, DataStats

_INDEX = ("_length", "_targets", "_file", "_position")
_COUNTS = ("dropped", "malformed", "changed", "missed")
_HASH = np.dtype([("high", "<u8"), ("low", "<u4"), ("unused", "<u4")])
_CHECKSUM_SIZE = 16
_SIGNATURE = "_signature"
JOINED = "_joined"
"""A column of the copy of a chunk: the file and the position of each of its records after the first, in turn."""
# What a table takes on disk besides its columns.
TABLE_OVERHEAD = 2000


class ShardBuilder:
    """Collects one shard's outcomes. Files are known by number, so that equal content is shared under any name."""

    def __init__(self) -> None:
        self.records_before_joining = 0
        self._columns: dict[str, list[NDArray[Any]]] = {}
        self._index: list[tuple[int, int, int, int]] = []
        self._hashes = bytearray()
        self._signatures = bytearray()
        self._counts: dict[str, Counter[str]] = {kind: Counter() for kind in _COUNTS}
        self._examples: list[tuple[str, int, int, str]] = []

    def keep(self, example: Example, file: int, position: int, known: Hashes | None = None) -> None:
        """A copy brings its `known` hash, since a table may have widened the type that its numbers were hashed in."""
        for name, values in example.columns.items():
            self._columns.setdefault(name, []).append(values)
        content, hashed_columns = 0, [values for name, values in example.columns.items() if name != UNHASHED]
        for values in [example.columns["identity"]] if "identity" in example.columns else hashed_columns:
            hashed = xxhash.xxh3_128_digest(values.data, seed=content)
            content = int.from_bytes(hashed[:8])
        self._hashes += hashed if known is None else np.array((known.high[0], known.low[0], 0), _HASH).tobytes()
        self._index.append((example.length, example.targets, file, position))
        for note in example.notes:
            self.note(note, file, position)

    def sign(self, signature: Signatures) -> None:
        """Give the example that was last kept its signature. Either all have one, or none."""
        self._signatures += signature.data

    def note(self, note: str, file: int, position: int) -> None:
        self._count("changed", note, "", file, position)

    def reject(self, outcome: Dropped | Malformed, file: int, position: int) -> None:
        self._count("dropped", outcome.reason, outcome.detail, file, position)
        if isinstance(outcome, Malformed):
            self._counts["malformed"][outcome.reason] += 1
        else:
            self._counts["missed"].update(outcome.missed)

    def table(self) -> pa.RecordBatch:
        index = np.array(self._index, dtype=np.int64).reshape(-1, len(_INDEX))
        hashes = np.frombuffer(self._hashes, dtype=_HASH)
        arrays = {name: to_arrow(index[:, number]) for number, name in enumerate(_INDEX)}
        arrays |= {"_high": to_arrow(hashes["high"]), "_low": to_arrow(hashes["low"])}
        if self._signatures:
            buffers = [None, pa.py_buffer(self._signatures)]
            arrays[_SIGNATURE] = pa.Array.from_buffers(pa.binary(PLACES), len(index), buffers)
        for name, rows in self._columns.items():
            values = to_arrow(np.concatenate([row for row in rows if len(row)] or rows))
            offsets = pa.py_buffer(np.cumsum([0, *map(len, rows)], dtype=np.int64))
            arrays[name] = pa.Array.from_buffers(
                pa.large_list(values.type), len(rows), [None, offsets], children=[values]
            )
        counts = {**self._counts, "records_before_joining": self.records_before_joining}
        remarks = orjson.dumps({"counts": counts, "examples": self._examples})
        return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays), metadata={"remarks": remarks})

    def _count(self, kind: str, reason: str, detail: str, file: int, position: int) -> None:
        self._counts[kind][reason] += 1
        if self._counts[kind][reason] <= EXAMPLES_OF_A_REASON:
            self._examples.append((reason, file, position, detail[:500].encode(errors="backslashreplace").decode()))


class PreparedShard:
    """Examples by row, with the index that planning needs. `names` are the files that they came from."""

    def __init__(self, table: pa.RecordBatch, names: Sequence[str]) -> None:
        self.names = names
        self.hold: object = None
        """The cache's hold on the file, which keeps it from eviction while this shard is in use."""
        self.lengths: Ints = to_numpy(table["_length"])
        self.targets: Ints = to_numpy(table["_targets"])
        self.hashes = Hashes(to_numpy(table["_high"]), to_numpy(table["_low"]))
        self.table = table
        self._columns = {
            name: (to_numpy(table[name].offsets), to_numpy(table[name].values))
            for name in table.schema.names
            if not name.startswith("_")
        }

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def signatures(self) -> Signatures:
        """Of no row, unless the shard was prepared for near deduplication."""
        content = self.table[_SIGNATURE].buffers()[1] if _SIGNATURE in self.table.schema.names else b""
        return np.frombuffer(content, np.uint8).reshape(-1, PLACES)

    def places(self) -> tuple[Ints, Ints]:
        """For each row the number of its file, and its position in that."""
        return to_numpy(self.table["_file"]), to_numpy(self.table["_position"])

    def columns(self, row: int) -> Columns:
        """Views into the mapped file."""
        return {name: values[at.item(row) : at.item(row + 1)] for name, (at, values) in self._columns.items()}

    def flat(self, name: str) -> tuple[Ints, NDArray[Any]]:
        """Where each row starts and the last one ends, and a column's rows end to end."""
        return self._columns[name]

    def origin(self, row: int) -> tuple[str, int]:
        """The file and the position that a row came from."""
        return self.names[self.table["_file"][row].as_py()], self.table["_position"][row].as_py()

    def origins(self, row: int) -> list[tuple[str, int]]:
        joined = self.table[JOINED][row].as_py() if JOINED in self.table.schema.names else []
        return [self.origin(row), *zip((self.names[file] for file in joined[::2]), joined[1::2], strict=True)]

    def digest(self) -> str:
        """A digest of the examples, whichever files held them."""
        return xxhash.xxh3_64_hexdigest(self.hashes.high.data)

    def remarks(self) -> DataStats:
        """What was dropped or changed while the shard was prepared."""
        stored = orjson.loads(self.table.schema.metadata[b"remarks"])
        examples: dict[str, list[str]] = {}
        for reason, file, position, detail in stored["examples"]:
            message = ": ".join(filter(None, (place(self.names[file], position), reason, detail)))
            examples.setdefault(reason, []).append(message)
        return DataStats(**stored["counts"], examples=examples)


def to_arrow(values: NDArray[Any]) -> pa.Array:
    """An array of numbers. pyarrow's own conversions import pandas wherever it is installed, which takes a second."""
    if values.dtype.kind not in "iuf" or not values.dtype.isnative:
        raise TypeError(f"Arrow does not lay out {values.dtype} as NumPy does. Store integers or floats.")
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(values: pa.Array) -> NDArray[Any]:
    """A read-only view."""
    whole = np.frombuffer(values.buffers()[1], values.type.to_pandas_dtype(), values.offset + len(values))
    whole.flags.writeable = False
    return whole[values.offset :]


def serialise(table: pa.RecordBatch) -> list[Any]:
    """The buffers that make up the table's file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_batch(table)
    body = sink.getvalue()
    return [body, xxhash.xxh3_128_digest(body)]


def write_table(path: Path, table: pa.RecordBatch) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        file.writelines(serialise(table))


def read_table(path: Path) -> pa.RecordBatch | None:
    """The mapped table, or nothing if the file is missing or damaged."""
    try:
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return parse_table(content)


def parse_table(content: pa.Buffer) -> pa.RecordBatch | None:
    body = content.slice(0, max(content.size - _CHECKSUM_SIZE, 0))
    if xxhash.xxh3_128_digest(body) != content.slice(body.size).to_pybytes():
        return None
    return pa.ipc.open_file(body).get_batch(0)
