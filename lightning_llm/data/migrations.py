"""How earlier versions of the ordering cut, shuffled, packed and held out their data.

A checkpoint's cursor counts those windows and steps, and its model has never seen the records that were held out then.
So a run that began that way goes on that way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from lightning_llm.data.dedup import Hashes
from lightning_llm.data.hashing import Ints, derive_seed, permutation, scramble
from lightning_llm.data.planning.best_fit import WholeDocuments
from lightning_llm.data.planning.ordering import Ordering, Windows
from lightning_llm.data.planning.packing import Layout, Packer, line_up
from lightning_llm.data.planning.plan import Plan, fill_last_step
from lightning_llm.data.planning.shards import Listing, Shard, cut_into_shards


class PassesTogether(Ordering):
    """A window of a mix shuffled all its passes over a source together, and each epoch began every source anew."""

    version = 2
    keeps_passes_apart = False


class FileByFile(PassesTogether):
    """A window was eight shards, a file's shards stayed together, and each window ended with small steps."""

    version = 1

    def cut(self, listing: Listing) -> list[Shard]:
        size = -(-self.window_size // 8)
        return cut_into_shards(listing, size, lambda _: size)

    def overlap(self, lane: Sequence[Shard]) -> float:
        return 0

    def windows(self, epoch: int) -> Windows:
        order = self._shuffled(self.shards, epoch)
        sizes = np.array([shard.size for shard in order])
        numbers = ((np.cumsum(sizes) - sizes / 2) * np.ceil(sizes.sum() / self.window_size) / sizes.sum()).astype(int)
        return Windows(order, [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)])

    def lap(self, lane: Sequence[Shard], epoch: int, lap: int) -> list[Shard]:
        return self._shuffled(lane, epoch, lap, lane[0].number)

    def rows(self, count: int, *purpose: object) -> Ints:
        return permutation(count, self.seed, "rows", *purpose)

    def first_window_of_mix(self, epoch: int) -> float:
        return self.window_size

    def group(self, lane: Sequence[Shard]) -> int:
        return 1

    def share_of_sample(self, lane: Sequence[Shard]) -> int:
        return 1

    def sample(self) -> tuple[list[Shard], Windows]:
        return [], self.windows(0)

    def arrange(self, numbers: Ints) -> Ints:
        return numbers

    def draw(self, hashes: Hashes, rows: Ints) -> Ints:
        return rows[np.argsort(scramble(hashes.high[rows], derive_seed(self.settings.seed, "held out")), kind="stable")]

    def plan(self, layout: Layout, batches_per_step: int, seed: int | None, is_last: bool, rounds: Ints | None) -> Plan:
        batches = np.stack([layout.edges[:-1], layout.edges[1:]], axis=1)
        batches = fill_last_step(batches[permutation(len(batches), seed, "batches")], batches_per_step)
        return Plan.of(layout, batches.reshape(-1, batches_per_step, 2), np.empty(0, np.int64))

    def _shuffled(self, shards: Sequence[Shard], *purpose: object) -> list[Shard]:
        if (seed := self.seed) is None:
            return list(shards)
        placed: list[tuple[float, list[Shard]]] = []
        for number, (_, of_source) in enumerate(groupby(shards, key=lambda shard: shard.label)):
            files = [list(parts) for _, parts in groupby(of_source, key=lambda shard: shard.first_of_file)]
            offset = permutation(1024, seed, "source", number, *purpose)[0] / 1024
            for rank, index in enumerate(permutation(len(files), seed, "files", number, *purpose)):
                parts = files[index]
                inner = permutation(len(parts), seed, "parts", parts[0].number, *purpose) if len(parts) > 1 else [0]
                placed.append(((rank + offset) / len(files), [parts[i] for i in inner]))
        return [shard for _, parts in sorted(placed, key=lambda item: item[0]) for shard in parts]


def ordering_of(version: int) -> type[Ordering]:
    return {each.version: each for each in (PassesTogether, FileByFile)}.get(version, Ordering)


def packer_of(version: int, packer: Packer) -> Packer:
    return _Blocks(**vars(packer)) if version == FileByFile.version and isinstance(packer, WholeDocuments) else packer


@dataclass(frozen=True)
class _Blocks:
    """Pretraining laid its documents end to end, and cut a block of `max_length` every `stride` tokens."""

    max_length: int
    batch_tokens: int
    stride: int | None
    isolate_documents: bool

    def pack(self, lengths: Ints, targets: Ints, seed: int | None) -> Layout:
        order, offsets = line_up(lengths, seed)
        stride = self.stride or self.max_length
        count = 1 + max(0, -(-(int(offsets[-1]) - self.max_length) // stride))
        starts = permutation(count, seed, "blocks") * stride
        stops = np.minimum(starts + self.max_length, offsets[-1])
        sequences = offsets.searchsorted(stops) - offsets.searchsorted(starts + 1) + 1 if self.isolate_documents else 1
        edges = np.append(np.arange(0, count, self.batch_tokens // self.max_length), count)
        return Layout(order, offsets, starts, stops, stops - starts - sequences, edges)

    def for_evaluation(self) -> Packer:
        return replace(self, stride=None)
