"""Files as shards of about one size, and the order in which an epoch meets them. Needs only a listing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from lightning_llm.data.hashing import permutation
from lightning_llm.data.sources.files import DataFile
from lightning_llm.data.sources.source import Source

SHARDS_IN_A_WINDOW = 8


@dataclass(frozen=True)
class Shard:
    """Several small files, or part `index` of the `count` parts of one large file."""

    number: int
    source: Source
    label: str
    files: tuple[DataFile, ...]
    index: int = 0
    count: int = 1

    @property
    def size(self) -> float:
        return max(sum(file.size for file in self.files), 1) / self.count


def cut_into_shards(listing: Sequence[tuple[Source, str, Sequence[DataFile]]], shard_size: int) -> list[Shard]:
    shards: list[Shard] = []
    for source, label, files in listing:
        for bundle in _bundles(files, shard_size):
            count = max(1, -(-bundle[0].size // shard_size))
            first = len(shards)
            shards += [Shard(first + index, source, label, bundle, index, count) for index in range(count)]
    return shards


def epoch_order(shards: Sequence[Shard], seed: int | None, *purpose: object) -> list[Shard]:
    """File order without a seed. With one, files are shuffled and sources are spread evenly over the epoch.

    A file's shards stay together, so that a file that must be fetched or unpacked whole is needed only once.
    """
    if seed is None:
        return list(shards)
    placed: list[tuple[float, list[Shard]]] = []
    for number, (_, of_source) in enumerate(groupby(shards, key=lambda shard: shard.label)):
        files = [list(parts) for _, parts in groupby(of_source, key=lambda shard: shard.number - shard.index)]
        offset = permutation(1024, seed, "source", number, *purpose)[0] / 1024
        for rank, index in enumerate(permutation(len(files), seed, "files", number, *purpose)):
            parts = files[index]
            inner = permutation(len(parts), seed, "parts", parts[0].number, *purpose) if len(parts) > 1 else [0]
            placed.append(((rank + offset) / len(files), [parts[i] for i in inner]))
    return [shard for _, parts in sorted(placed, key=lambda item: item[0]) for shard in parts]


def window_edges(order: Sequence[Shard], window_size: int) -> list[int]:
    """Cuts `order` into runs of about equal size, so that the last window is no small remainder."""
    sizes = np.array([shard.size for shard in order])
    count = np.ceil(sizes.sum() / window_size)
    numbers = ((np.cumsum(sizes) - sizes / 2) * count / sizes.sum()).astype(int)
    return [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)]


def rest_of_file(order: Sequence[Shard], index: int) -> list[Shard]:
    """The shards of the file at `index` that follow it."""
    shard = order[index]
    return [later for later in order[index + 1 : index + shard.count] if later.files is shard.files]


def _bundles(files: Sequence[DataFile], shard_size: int) -> Iterator[tuple[DataFile, ...]]:
    bundle: list[DataFile] = []
    size = 0
    for file in files:
        if bundle and size + file.size > shard_size:
            yield tuple(bundle)
            bundle, size = [], 0
        bundle.append(file)
        size += file.size
    if bundle:
        yield tuple(bundle)
