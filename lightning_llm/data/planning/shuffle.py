"""The shuffle of whole files and their shards, by which every window is an even sample of the corpus.

A file that is remote or compressed is prepared in one pass, and waits in the cache until its last shard has trained.
So only `shuffle_buffer` of the files is in use at a time. They are drawn evenly from the listing, and each gives its
shards, drawn evenly from it, over that stretch of the epoch. Local files follow the same rule, so that a run does not
depend on where its files lie.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from lightning_llm.data.hashing import even_keys
from lightning_llm.data.planning.shards import Shard


def spread(shards: Sequence[Shard], overlap: float, seed: int, *purpose: object) -> list[Shard]:
    """Each file's shards over a stretch of the order that is `overlap` bytes longer than the file itself."""
    times = even_keys(len(shards), seed, "shards", *purpose)
    files = np.cumsum([shard.index == 0 for shard in shards]) - 1
    sizes = np.bincount(files, [shard.size for shard in shards])
    if overlap + sizes.max() < (total := sizes.sum()):
        order = np.argsort(even_keys(len(sizes), seed, "files", *purpose), kind="stable")
        middles = (np.cumsum(sizes[order]) - sizes[order] / 2)[np.argsort(order)]
        stretches = sizes + overlap * (np.bincount(files) > 1)
        # The stretches lie on a circle, so that as many files are in use at the epoch's ends as in its middle.
        times = (middles[files] + (times - 0.5) * stretches[files]) % total
    return [shards[index] for index in np.argsort(times, kind="stable")]


def with_opening(order: Sequence[Shard], fetched: float, size: float) -> tuple[list[Shard], int]:
    """Move to the front about `size` bytes of the first files, which have `fetched` bytes or are one. Counts them."""
    files = _sizes_of_files(order)
    early = {first for first, end in zip(files, accumulate(files.values()), strict=True) if end <= fetched}
    theirs = [shard for shard in order if shard.first_of_file in early or shard.files is order[0].files]
    opening = theirs[: 1 + int(np.searchsorted(np.cumsum([shard.size for shard in theirs]), size))]
    moved = {shard.number for shard in opening}
    return opening + [shard for shard in order if shard.number not in moved], len(opening)


def needs_opening(order: Sequence[Shard], size: float) -> bool:
    """Whether the first `size` bytes of the order are of files that are much more than that, and than one of them."""
    first = order[: 1 + int(np.searchsorted(np.cumsum([shard.size for shard in order]), size))]
    files = _sizes_of_files(first).values()
    return sum(files) > 1.25 * max(size, *files)


def _sizes_of_files(shards: Sequence[Shard]) -> dict[int, float]:
    return {shard.first_of_file: shard.size * shard.count for shard in shards}
