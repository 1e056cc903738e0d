"""What each source has still to give of the pass that it is in, at some step.

A checkpoint holds it, since the plan cannot be made again once a file is gone. When the mix changes, each source first
works off its backlog, so that none of its records comes again before all have come.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lightning_llm.data.encoding import Columns, Rows
from lightning_llm.data.hashing import Ints
from lightning_llm.data.planning.best_fit import Pieces
from lightning_llm.data.planning.plan import Plan
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.planning.window import IDENTITY, LAP, ROW, START, STOP, STRETCH, Provenance, Selection, piece_of


class Rest(NamedTuple):
    """What is still to come of a shard that has been begun."""

    stretches: Ints
    """[count, 3]: a row, and a start and a stop in it. A whole record stops at 0."""
    extents: Sequence[int] = ()
    """For a shard of several files: the rows of each, or its tokens if those are joined into chunks."""

    def of_files(self, files: Sequence[int], room: int) -> "Rest":
        """The same for a shard of only some of the files. `room` is the size of a chunk, or 1.

        Chunks are then cut at other places, and one is still to come only if none of its tokens has come.
        """
        if not self.extents:
            return Rest(self.stretches[:0])
        old, extents = np.cumsum([0, *self.extents])[files], np.array(self.extents)[files]
        new = np.cumsum(extents) - extents

        def row_before(places: Ints) -> Ints:
            owners = new.searchsorted(places, side="right") - 1
            return np.asarray((places - new[owners] + old[owners]) // room)

        rows, firsts = self.stretches[:, 0], np.arange(0, extents.sum(), room)
        if room == 1:
            stretches = self.stretches[np.isin(rows, before := row_before(firsts))]
            stretches[:, 0] = before.searchsorted(stretches[:, 0])
        else:
            lasts = np.minimum(firsts + room, extents.sum()) - 1
            found = np.flatnonzero(np.isin(row_before(firsts), rows) & np.isin(row_before(lasts), rows))
            stretches = np.pad(found[:, None], ((0, 0), (0, 2)))
        return Rest(stretches, extents.tolist())

    def of(self, selection: Selection) -> Selection:
        """These stretches of all that a shard gives."""
        stretches = self.stretches[np.isin(self.stretches[:, 0], selection.rows)]
        stretches = stretches[stretches[:, 2] <= selection.records.lengths[stretches[:, 0]]]
        stands_for = np.pad(stretches, ((0, 0), (ROW, 0)))
        stands_for[:, IDENTITY] = selection.identity
        rows = _Stretches(selection.records, stretches)
        return selection._replace(rows=np.arange(len(stretches)), joined=rows, stands_for=stands_for)


class _Stretches:
    """Each is a record of its own."""

    def __init__(self, records: Rows, stretches: Ints) -> None:
        self._records, self._stretches = records, np.ascontiguousarray(stretches)
        rows, starts, stops = stretches.T
        self.lengths: Ints = np.where(stops, stops - starts, records.lengths[rows])
        self.targets: Ints = np.where(stops, stops - starts - 1, records.targets[rows])

    def columns(self, row: int) -> Columns:
        own, start, stop = self._stretches[row].tolist()
        return piece_of(self._records.columns(own), start, stop) if stop else self._records.columns(own)

    def origins(self, row: int) -> list[tuple[str, int]]:
        return self._records.origins(self._stretches.item(row, 0))

    def digest(self) -> str:
        return self._records.digest() + xxhash.xxh3_64_hexdigest(self._stretches.tobytes())


@dataclass(frozen=True)
class Backlog:
    """Shards are known by their identity. One that is neither `waiting` nor among the `rests` has been used up."""

    epoch: int
    window: int
    """A number that no window of the epoch has had."""
    done: float
    """The share of the epoch that lies behind."""
    tokens: int
    ledger_entries: int
    held_out: str
    """The name of the file of held-out records."""
    room: int
    """The size of a chunk where records are joined, else 1."""
    waiting: frozenset[int]
    rests: Mapping[int, Rest] = field(default_factory=dict)
    records: Mapping[str, int] = field(default_factory=dict)
    """How many each source with a weight or a quota has given in the epoch."""

    def pending(self, order: Sequence[Shard]) -> list[Shard]:
        """Those that have been begun come first, since they are likely to be in the cache."""
        begun = [shard for shard in order if shard.identity in self.rests]
        return begun + [shard for shard in order if shard.identity in self.waiting]

    def to_plain(self) -> dict[str, Any]:
        """Rows are given as differences, which compress well."""
        rests = [
            [identity, np.diff(rest.stretches[:, 0], prepend=0), *map(np.ascontiguousarray, rest.stretches.T[1:])]
            for identity, rest in self.rests.items()
        ]
        extents = [rest.extents for rest in self.rests.values()]
        return vars(self) | {"waiting": sorted(self.waiting), "rests": rests, "extents": extents}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Backlog":
        rests = {
            identity: Rest(np.array([np.cumsum(rows), starts, stops], np.int64).T, extents)
            for (identity, rows, starts, stops), extents in zip(plain["rests"], plain["extents"], strict=True)
        }
        given = {name: value for name, value in plain.items() if name not in ("waiting", "rests", "extents")}
        return cls(**given, waiting=frozenset(plain["waiting"]), rests=rests)


class LaneEnd(NamedTuple):
    """Where a lane stands after a window."""

    label: str | None
    shards: Sequence[Shard]
    lap: int
    later: Sequence[Shard]
    """Those that this lap has not begun."""
    rests: Mapping[int, Rest]
    """What a change of the mix has left of some of those."""
    records: int = 0
    in_hand: tuple[Provenance, Ints] | None = None
    """The group of shards that is being drawn from, and its records that no window has taken."""


class Outlook(NamedTuple):
    """What comes after a window. Like all here, it keeps no shard in the cache."""

    base: Backlog
    """With no shard in it."""
    lanes: Sequence[LaneEnd]
    extents: Mapping[int, Sequence[int]]
    shards: Sequence[Shard]
    """All of the corpus."""

    def backlog(self, window: Provenance, plan: Plan, steps: int, done: float) -> Backlog:
        """Once so many of the window's steps have been taken."""
        tokens = self.base.tokens - tokens_after(window, plan, steps)
        return replace(self._backlog_of(self.lanes, _untrained(window, plan, steps)), done=done, tokens=tokens)

    def of_next_epoch(self, tokens: int, carried: Sequence[Sequence[int]]) -> Backlog:
        """At its start, when all is waiting but for what the `carried` passes have given."""
        lanes = list(compress(self.lanes, carried))
        left = self._backlog_of(lanes, np.empty((0, len(STRETCH)), np.int64))
        anew = {shard.identity for shard in self.shards} - {shard.identity for lane in lanes for shard in lane.shards}
        return replace(
            left, epoch=left.epoch + 1, window=0, done=0.0, tokens=tokens, waiting=left.waiting | anew, records={}
        )

    def _backlog_of(self, lanes: Sequence[LaneEnd], untrained: Ints) -> Backlog:
        waiting, rests, records = set[int](), dict[int, Rest](), {}
        for lane in lanes:
            own = untrained[np.isin(untrained[:, IDENTITY], [shard.identity for shard in lane.shards])]
            records[lane.label or ""] = max(lane.records - int(np.count_nonzero(own[:, STOP] == 0)), 0)
            own = own[own[:, LAP] == (lap := own[:, LAP].min(initial=lane.lap))]
            if lap == lane.lap:
                later = {shard.identity for shard in lane.later}
                rests |= {identity: rest for identity, rest in lane.rests.items() if identity in later}
                waiting |= later - lane.rests.keys()
            if lap == lane.lap and lane.in_hand is not None:
                own = np.concatenate([own, Provenance.of_records(*lane.in_hand)])
            own = own[np.lexsort((own[:, START], own[:, ROW], own[:, IDENTITY]))]
            identities, starts = np.unique(own[:, IDENTITY], return_index=True)
            for identity, part in zip(identities.tolist(), np.split(own, starts)[1:], strict=True):
                rests[identity] = Rest(part[:, ROW:], self.extents.get(identity, ()))
        return replace(self.base, waiting=frozenset(waiting), rests=rests, records=records)


def tokens_after(window: Provenance, plan: Plan, steps: int) -> int:
    """How many of a window's tokens come after so many steps. Where pieces overlap, a token still counts once."""
    taken = int(plan.tokens[:steps].sum()) / int((plan.layout.stops - plan.layout.starts).sum())
    return round(int(window.lengths.sum()) * (1 - taken))


def _untrained(window: Provenance, plan: Plan, steps: int) -> Ints:
    """The records that those steps have not touched, and the other pieces of those that they have."""
    pieces, (firsts, stops) = Pieces.of(plan.layout), plan.batches[:steps].reshape(-1, 2).T
    bounds = len(pieces.units)
    units = np.cumsum(np.bincount(firsts, minlength=bounds) - np.bincount(stops, minlength=bounds))[:-1] > 0
    is_trained = np.repeat(units, np.diff(pieces.units))
    is_touched = np.bincount(pieces.order[is_trained], minlength=len(window.rows)) > 0
    others = np.flatnonzero(is_touched[pieces.order] & ~is_trained)
    starts = pieces.skipped[others]
    cut = window.of_pieces(pieces.order[others], starts, starts + np.diff(pieces.offsets)[others])
    return np.concatenate([window.of_records(np.flatnonzero(~is_touched)), cut])
