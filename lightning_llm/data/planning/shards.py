"""Files as shards: the parts in which they are prepared, and of which windows are made. Needs only a listing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_llm.data.sources.files import DataFile, extent_of
from lightning_llm.data.sources.source import Source, is_mixed

Listing = Sequence[tuple[Source, str, Sequence[DataFile]]]
"""Each source with its label and its files."""


@dataclass(frozen=True)
class Shard:
    """Several small files, or part `index` of the `count` parts of one large file."""

    number: int
    source: Source
    label: str
    files: tuple[DataFile, ...]
    index: int = 0
    count: int = 1
    lineage: tuple[int, ...] = ()
    """Once the mix has changed: its `identity`, and those of the shards that it was a part of."""

    @property
    def identity(self) -> int:
        """What the run knows it by. Unlike its `number`, that outlasts a change of the mix."""
        return self.lineage[0] if self.lineage else self.number

    @cached_property
    def size(self) -> float:
        return max(sum(map(extent_of, self.files)), 1) / self.count

    @property
    def lane(self) -> str | None:
        return lane_of(self.source, self.label)

    @property
    def first_of_file(self) -> int:
        """The number of its file's first shard."""
        return self.number - self.index


def lane_of(source: Source, label: str) -> str | None:
    """In a mix each source with a weight or a quota is a lane, and all others together are one."""
    return label if is_mixed(source) else None


def cut_into_shards(listing: Listing, bundle_size: int, part_size: Callable[[Shard], int]) -> list[Shard]:
    """Small files are bundled up to `bundle_size`, and a large one is cut into equal parts of at most `part_size`."""
    shards: list[Shard] = []
    for source, label, files in listing:
        for bundle in _bundles(files, bundle_size):
            first = len(shards)
            count = max(1, -(-extent_of(bundle[0]) // part_size(Shard(first, source, label, bundle))))
            shards += [Shard(first + index, source, label, bundle, index, count) for index in range(count)]
    return shards


def window_edges(order: Sequence[Shard], window_size: int) -> list[int]:
    """Cuts `order` into runs of about equal size, so that the last window is no small remainder."""
    sizes = np.array([shard.size for shard in order])
    # Rounded, or the parts of files that fill a window exactly could add up to a hair more.
    count = np.ceil(sizes.sum().round() / window_size)
    numbers = ((np.cumsum(sizes) - sizes / 2) * count / sizes.sum()).astype(int)
    return [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)]


def rest_of_files(order: Sequence[Shard], stop: int) -> list[Shard]:
    """The shards from `stop` on of the files that have one before it."""
    begun = {shard.first_of_file for shard in order[:stop] if shard.count > 1}
    return [shard for shard in order[stop:] if shard.first_of_file in begun] if begun else []


def _bundles(files: Sequence[DataFile], shard_size: int) -> Iterator[tuple[DataFile, ...]]:
    bundle: list[DataFile] = []
    size = 0
    for file in files:
        if bundle and size + extent_of(file) > shard_size:
            yield tuple(bundle)
            bundle, size = [], 0
        bundle.append(file)
        size += extent_of(file)
    if bundle:
        yield tuple(bundle)
