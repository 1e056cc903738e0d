"""Rounds: the parts of a window that are shuffled and packed apart, and trained on one after the other.

A window of a mix may hold the end of one pass over a source and the start of the next, or a change of the weights. A
round ends at each, so no record comes again before the others of its source, and the shares follow their schedule.
"""

from collections.abc import Sequence

import numpy as np

from lightning_llm.data.hashing import Ints, derive_seed, permutation
from lightning_llm.data.planning.best_fit import Pieces
from lightning_llm.data.planning.demand import Floats
from lightning_llm.data.planning.packing import Layout, Packer
from lightning_llm.data.planning.window import Selection, Window

# Each round ends with a micro-batch that is not full, so rounds are joined where they would have fewer than this.
_BATCHES_A_ROUND = 2


def shares_given(selections: Sequence[Selection], seed: int | None, *purpose: object) -> tuple[Floats, Floats]:
    """Of a lane's tokens in a window: the share before the middle of each record, and before each new pass."""
    lengths = np.concatenate([np.empty(0, np.int64), *(each.lengths for each in selections)])
    laps = np.repeat([each.lap for each in selections], [len(each.rows) for each in selections])
    order = permutation(len(lengths), seed, "rounds", *purpose)
    order = order[np.argsort(laps[order], kind="stable")]
    ends, middles = np.cumsum(lengths[order]), np.empty(len(lengths))
    middles[order] = ends - lengths[order] / 2
    return middles / max(lengths.sum(), 1), ends[:-1][np.diff(laps) > 0] / max(lengths.sum(), 1)


def pack_in_rounds(packer: Packer, window: Window, seed: int | None) -> tuple[Layout, Ints | None]:
    """The window's layout, and the round of each micro-batch if there are several."""
    whole = packer.pack(window.lengths, window.targets, seed)
    if window.rounds is None or (most := (len(whole.edges) - 1) // _BATCHES_A_ROUND) < 2:
        return whole, None
    found, rounds = np.unique(window.rounds, return_inverse=True)
    rounds = rounds * min(most, len(found)) // len(found)
    members = np.split(np.argsort(rounds, kind="stable"), np.bincount(rounds).cumsum()[:-1])
    seeds = (None if seed is None else derive_seed(seed, "round", number) for number in range(len(members)))
    layouts = [packer.pack(window.lengths[own], window.targets[own], s) for own, s in zip(members, seeds, strict=True)]
    counts = [len(layout.edges) - 1 for layout in layouts]
    return _end_to_end(list(map(Pieces.of, layouts)), members), np.repeat(np.arange(len(layouts)), counts)


def _end_to_end(layouts: Sequence[Pieces], records: Sequence[Ints]) -> Pieces:
    def chained(edges: list[Ints]) -> Ints:
        return np.concatenate([[0], np.cumsum(np.concatenate([np.diff(each) for each in edges]))])

    order = np.concatenate([own[layout.order] for layout, own in zip(layouts, records, strict=True)])
    offsets, units, edges = (
        chained([getattr(each, name) for each in layouts]) for name in ("offsets", "units", "edges")
    )
    targets, skipped = (np.concatenate([getattr(each, name) for each in layouts]) for name in ("targets", "skipped"))
    return Pieces(order, offsets, offsets[units[:-1]], offsets[units[1:]], targets, edges, skipped, units)
