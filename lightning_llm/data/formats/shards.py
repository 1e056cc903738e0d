"""Which shard a record belongs to."""

import sys
from collections.abc import Callable


class Shards:
    """`count` equal parts of a file's bytes, rows or ids. A record belongs to the part in which it starts.

    The wanted records are those that start from `start` and before `stop`. Measuring a file can take a pass over
    it, so `measure` is called only if there is more than one part.
    """

    def __init__(self, count: int, only: int | None, measure: Callable[[], int]) -> None:
        if count < 1 or not 0 <= (only or 0) < count:
            raise ValueError(f"There is no shard {only} of {count}.")
        self._count = count
        self._size = max(measure(), 1) if count > 1 else sys.maxsize
        self.start = 0 if only is None else self._first_of(only)
        self.stop = self._size if only is None else self._first_of(only + 1)

    def of(self, offset: int) -> int:
        return offset * self._count // self._size

    def _first_of(self, shard: int) -> int:
        return -(-shard * self._size // self._count)
