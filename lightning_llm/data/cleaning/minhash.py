"""MinHash signatures of texts, and which of them are alike (Broder 1997; Li and König 2010, arXiv 0910.3349).

Two texts are as alike as the share of their runs of five words that they have in common, which is their Jaccard
similarity. Signatures that agree in a band of a few places are candidates, and their whole signatures then decide.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from lightning_llm.data.cleaning.words import GAP, Words
from lightning_llm.data.hashing import Ints
from lightning_llm.errors import UserError

Signatures = NDArray[np.uint8]
"""[texts, PLACES]: the last byte of each minimum. A text that is too short to judge has only zeros."""
Keys = NDArray[np.uint64]

PLACES = 128
VERSION = 1, RMinHash.ALGORITHM_VERSION
_FEWEST_WORDS = 10
# Of the pairs that are just at the threshold, so many share a band. Of those above it, nearly all do.
_FOUND_AT_THRESHOLD = 0.85
_PACKED = struct.Struct(f"<{PLACES}I")
_PAIRS_AT_ONCE = 1 << 16
_IMPORTED_BY = os.getpid()


def signatures_of(words: Words) -> Signatures:
    runs, edges = words.runs(GAP + 1), words.edges.astype(np.uint64)
    # A forked child has the parent's thread pool without its threads. A single text does not use the pool.
    parts = [edges] if os.getpid() == _IMPORTED_BY else [np.array(pair) for pair in pairwise(edges)]
    rows = (
        row
        for part in parts
        for row in RMinHash.digest_matrix_from_flat_token_hashes(
            runs[part[0] : part[-1]], part - part[0], PLACES, 0
        ).to_rows()
    )
    signatures = np.frombuffer(b"".join(starmap(_PACKED.pack, rows)), np.uint8)[::4].reshape(-1, PLACES)
    return np.asarray(signatures * (words.counts >= _FEWEST_WORDS)[:, None], np.uint8)


def similarity(first: Signatures, second: Signatures) -> NDArray[np.float64]:
    """Of each pair of rows. One place in 256 agrees by chance."""
    return np.asarray(((first == second).mean(axis=1) * 256 - 1) / 255)


class Matches(NamedTuple):
    """For each text, one that it is like, or -1, and how alike they are."""

    partner: Ints
    similarity: NDArray[np.float64]

    @classmethod
    def none(cls, count: int) -> "Matches":
        return cls(np.full(count, -1), np.zeros(count))


@dataclass(frozen=True)
class Matcher:
    threshold: float

    def __post_init__(self) -> None:
        if not 0.5 <= self.threshold <= 1:
            raise UserError(f"dedup_threshold is {self.threshold}, but it must be from 0.5 to 1.")

    @cached_property
    def band_size(self) -> int:
        """The longest that finds enough pairs, since long bands are few. With its number, a band fits 64 bits."""
        found = {size: 1 - (1 - self.threshold**size) ** (PLACES // size) for size in range(4, 8)}
        return max(size for size, share in found.items() if share >= _FOUND_AT_THRESHOLD)

    def keys(self, signatures: Signatures) -> Iterator[tuple[Ints, Keys]]:
        """For each band: the rows that can be judged, in the order of their keys, and those keys."""
        rows, size = np.flatnonzero(signatures.any(axis=1)), self.band_size
        for band in range(PLACES // size):
            key_bytes = np.full((len(rows), 8), band, np.uint8)
            key_bytes[:, :size] = signatures[rows, band * size : (band + 1) * size]
            order = np.argsort(keys := key_bytes.view("<u8")[:, 0], kind="stable")
            yield rows[order], keys[order]

    def among(self, signatures: Signatures) -> Matches:
        """For each text, an earlier one that it is like. Of those that share a band, the first stands for all."""
        matches = Matches.none(len(signatures))
        for rows, keys in self.keys(signatures):
            firsts = rows[keys.searchsorted(keys)]
            self.confirm(matches, signatures, rows[firsts != rows], signatures, firsts[firsts != rows])
        return matches

    def between(self, signatures: Signatures, known: Signatures) -> Matches:
        """For each text, one of the `known` that it is like."""
        matches = Matches.none(len(signatures))
        for (rows, keys), (others, theirs) in zip(self.keys(signatures), self.keys(known), strict=True):
            if len(theirs):
                found = theirs.take(places := theirs.searchsorted(keys), mode="clip") == keys
                self.confirm(matches, signatures, rows[found], known, others[places[found]])
        return matches

    def confirm(
        self, matches: Matches, ours: Signatures, rows: Ints, theirs: Signatures, others: Ints, first: int = 0
    ) -> None:
        """Note in `matches` those candidates that are alike. `theirs` are numbered from `first`."""
        unmatched = np.flatnonzero(matches.partner[rows] < 0)
        for start in range(0, len(unmatched), _PAIRS_AT_ONCE):
            part = unmatched[start : start + _PAIRS_AT_ONCE]
            found = similarity(ours[rows[part]], theirs[others[part]])
            alike = np.flatnonzero(found >= self.threshold)
            own, once = np.unique(rows[part[alike]], return_index=True)
            matches.partner[own], matches.similarity[own] = first + others[part[alike[once]]], found[alike[once]]
