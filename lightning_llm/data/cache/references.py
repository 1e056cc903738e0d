"""The outside files that a shard's records name, such as audio, with their state when the shard was prepared."""

import os
from collections.abc import Iterable

import pyarrow as pa
import xxhash

_PATHS_AT_ONCE = 4096


class References:
    def __init__(self) -> None:
        self._paths: dict[bytes, None] = {}
        self._state = xxhash.xxh3_128()

    def add(self, paths: Iterable[str]) -> None:
        for path in map(os.fsencode, paths):
            if path not in self._paths:
                self._paths[path] = None
                self._state.update(_state_of(path))

    def table(self) -> pa.RecordBatch:
        paths = pa.array(self._paths, pa.large_binary())
        return pa.RecordBatch.from_pydict({"path": paths}, metadata={"state": self._state.hexdigest()})


def are_unchanged(table: pa.RecordBatch) -> bool:
    state = xxhash.xxh3_128()
    for start in range(0, len(table), _PATHS_AT_ONCE):
        for path in table["path"].slice(start, _PATHS_AT_ONCE).to_pylist():
            state.update(_state_of(path))
    return bool(state.hexdigest().encode() == table.schema.metadata[b"state"])


def _state_of(path: bytes) -> bytes:
    try:
        stat = os.stat(path)  # noqa: PTH116  (A Path for each of a million clips would cost more than the call.)
    except (OSError, ValueError):
        return b"missing;"
    return b"%d %d %d;" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
