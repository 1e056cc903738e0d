"""The runs of words in benchmarks' texts, and the records that hold one (Brown et al. 2020, arXiv 2005.14165)."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from lightning_llm.data.cleaning.words import Words
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.hashing import Ints, digest

SHORTEST = 8
"""A benchmark's text that is shorter than a run is matched whole, if it has this many words."""
# The filter has at least two to this power bits for each run, so it lets at most 3% of other runs through.
_FILTER_BITS = 5


class Item(NamedTuple):
    """A record of a benchmark."""

    benchmark: str
    place: str
    runs: NDArray[np.uint64]
    heads: NDArray[np.uint64]
    """The hash of the first words of each run, as many as the shortest has."""


class Benchmarks:
    """`length` is the number of words in a run."""

    def __init__(self, items: Sequence[Item], length: int) -> None:
        self._items = [(item.benchmark, item.place) for item in items]
        self._lengths = range(min(SHORTEST, length), length + 1)
        self._runs, first = np.unique(np.concatenate([item.runs for item in items]), return_index=True)
        self._owners = np.repeat(np.arange(len(items), dtype=np.int32), [len(item.runs) for item in items])[first]
        bits = max(len(self._runs).bit_length() + _FILTER_BITS, 16)
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(1 << bits - 3, np.uint8)
        np.bitwise_or.at(self._filter, *self._bits_of(np.concatenate([item.heads for item in items])))
        self.content = xxhash.xxh3_128_hexdigest(self._runs.data)
        """A digest of what is matched, whichever files hold it."""
        names = [(benchmark, PurePath(place).name) for benchmark, place in self._items]
        self.key = digest(self.content, names, xxhash.xxh3_128_hexdigest(self._owners.data))

    def overlaps(self, words: Words) -> dict[int, Dropped]:
        """The texts that hold a run. One that overlaps several benchmarks counts for the first of them."""
        bytes_, bits = self._bits_of(words.runs(self._lengths[0]))
        starts = np.flatnonzero(self._filter.take(bytes_) & bits)
        texts = words.edges.searchsorted(starts, side="right") - 1
        owners: Ints = np.full(len(words.edges), len(self._items))
        for length in self._lengths:
            runs = words.runs_at(starts, length)
            found = self._runs.take(places := self._runs.searchsorted(runs), mode="clip") == runs
            np.minimum.at(owners, texts[found], self._owners[places[found]])
        overlapping = {text: self._items[owners[text]] for text in np.flatnonzero(owners < len(self._items)).tolist()}
        return {
            text: Dropped(f"overlaps {name}", f"shares words with {at}") for text, (name, at) in overlapping.items()
        }

    def _bits_of(self, heads: NDArray[np.uint64]) -> tuple[Ints, NDArray[np.uint8]]:
        """The byte of the filter that stands for each, and the bit in it."""
        places = (heads >> self._shift).view(np.int64)
        return places >> 3, np.left_shift(np.uint8(1), places.astype(np.uint8) & 7)
