"""The first document that had each key, on disk, in memory that does not grow with their number.

It is a log-structured merge tree: each window adds a sorted run of the entries before it, and small runs are merged
into larger ones. So a window looks into a few files, however many came before it. A run can always be made again from
the entries, and no result depends on which runs there are.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.atomic import flush_to_disk, partial_name, remove
from lightning_llm.data.cache.leases import advisory_lock
from lightning_llm.data.cleaning.entries import Branches, branch_of, reference
from lightning_llm.data.cleaning.minhash import Keys
from lightning_llm.data.hashing import Ints

Pairs = NDArray[Any]
PAIR = np.dtype([("key", "<u8"), ("value", "<i8")])
"""A value's upper half is the ordinal of its entry."""

# All three count pairs. Merging more than the last would keep the ranks waiting too long.
_BLOCK, _SORTED_IN_MEMORY, _LARGEST_RUN = 1 << 18, 1 << 21, 1 << 29


def pairs_of(keys: Keys, values: Ints) -> Pairs:
    pairs = np.empty(len(keys), PAIR)
    pairs["key"], pairs["value"] = keys, values
    return pairs


class _Run(NamedTuple):
    """Of the entries from `start` to `stop`."""

    start: int
    stop: int
    size: int
    path: Path

    def block(self, file: BinaryIO, number: int) -> Pairs:
        """Mapped by itself, so that its pages leave this process when it goes."""
        count = min(_BLOCK, self.size - number * _BLOCK)
        return np.asarray(np.memmap(file, PAIR, "r", number * _BLOCK * PAIR.itemsize, count))

    def blocks(self, file: BinaryIO) -> Iterator[Pairs]:
        return (self.block(file, number) for number in range(-(-self.size // _BLOCK)))


class Index(ExitStack):
    """Of the first `count` entries, whose pairs `pairs_in` gives by ordinal. Close it after use."""

    def __init__(
        self, folder: Path, kind: str, count: int, branches: Branches, pairs_in: Callable[[int], Pairs]
    ) -> None:
        super().__init__()
        self._folder, self._kind, self._count, self._branches = folder, kind, count, branches
        # All ranks would do the same work. The first does it, and the others find it done.
        with advisory_lock(folder / f"{kind}.lock"):
            runs = self._stored()
            while (start := runs[-1].stop if runs else 0) < count:
                runs = self._merged([*runs, self._sorted(start, pairs_in)])
            self._runs = [(run, self.enter_context(run.path.open("rb"))) for run in runs]
        self._firsts = [np.array([b["key"][0] for b in run.blocks(file)], np.uint64) for run, file in self._runs]

    def find(self, keys: Keys) -> Ints:
        """The least value of each of these sorted keys, or -1."""
        values = np.full(len(keys), -1)
        for (run, file), firsts in zip(self._runs, self._firsts, strict=True):
            edges = np.append(keys.searchsorted(firsts), len(keys))
            for number in np.flatnonzero(np.diff(edges)).tolist():
                block, part = run.block(file, number), slice(edges[number], edges[number + 1])
                found = block[np.minimum(block["key"].searchsorted(keys[part]), len(block) - 1)]
                is_first = (found["key"] == keys[part]) & (values[part] < 0)
                np.copyto(values[part], found["value"], where=is_first)
        # A rank that is further on, or an earlier start of the run, may have added later entries.
        return np.where(values < reference(self._count), values, -1)

    def _stored(self) -> list[_Run]:
        """The fewest runs that follow each other. Those that an earlier window has merged, nobody reads any more."""
        found = []
        for path in self._folder.glob(f"{self._kind}-*.run"):
            if name := re.fullmatch(r"\w+-(\d+)-(\d+)-.*", path.name):
                run = self._run(int(name[1]), int(name[2]), path.stat().st_size // PAIR.itemsize)
                found += [run] if run.path == path else []
        runs: list[_Run] = []
        for run in sorted(found, key=lambda run: (run.start, -run.stop)):
            if run.start == (runs[-1].stop if runs else 0):
                runs.append(run)
            elif runs and run.stop <= runs[-1].stop < self._count:
                remove(run.path)
        return runs

    def _sorted(self, start: int, pairs_in: Callable[[int], Pairs]) -> _Run:
        parts: list[Pairs] = []
        size = 0
        while start + len(parts) < self._count and size < _SORTED_IN_MEMORY:
            parts.append(pairs_in(start + len(parts)))
            size += len(parts[-1])
        return self._write(start, start + len(parts), [_firsts(parts)])

    def _merged(self, runs: list[_Run]) -> list[_Run]:
        """A run is merged with all after it once they are three times its size."""
        for first, run in enumerate(runs[:-1]):
            if 4 * run.size <= sum(each.size for each in runs[first:]) <= _LARGEST_RUN:
                with ExitStack() as stack:
                    blocks = [each.blocks(stack.enter_context(each.path.open("rb"))) for each in runs[first:]]
                    return [*runs[:first], self._write(run.start, runs[-1].stop, _merge(blocks))]
        return runs

    def _write(self, start: int, stop: int, blocks: Iterable[Pairs]) -> _Run:
        partial = partial_name(self._folder / self._kind)
        try:
            with partial.open("wb") as file:
                size = sum(file.write(block.tobytes()) for block in blocks) // PAIR.itemsize
            flush_to_disk(partial)
            partial.replace((run := self._run(start, stop, size)).path)
        finally:
            remove(partial)
        return run

    def _run(self, start: int, stop: int, size: int) -> _Run:
        """Its name holds its size, by which one that is cut short is passed over."""
        branch = branch_of(stop - 1, self._branches)
        return _Run(start, stop, size, self._folder / f"{self._kind}-{start}-{stop}-{size}{branch and '.'}{branch}.run")


def _firsts(parts: Sequence[Pairs]) -> Pairs:
    """In the order of the keys, the first pair that has each."""
    pairs = np.concatenate(parts)
    return np.asarray(pairs.take(np.unique(pairs["key"], return_index=True)[1]))


def _merge(runs: Sequence[Iterator[Pairs]]) -> Iterator[Pairs]:
    heads = {number: block for number, run in enumerate(runs) if (block := next(run, None)) is not None}
    while heads:
        limit = min(block["key"][-1] for block in heads.values())
        cuts = {number: block["key"].searchsorted(limit, "right") for number, block in heads.items()}
        yield _firsts([heads[number][:cut] for number, cut in cuts.items()])
        for number, cut in cuts.items():
            if (rest := heads[number][cut:] if cut < len(heads[number]) else next(runs[number], None)) is None:
                del heads[number]
            else:
                heads[number] = rest
