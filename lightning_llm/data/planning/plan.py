"""The plan of a window: which units make each micro-batch of each optimiser step. It never sees the world size."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_llm.data.hashing import Ints, permutation
from lightning_llm.data.planning.packing import Layout, RecordSlice


@dataclass(frozen=True)
class Plan:
    layout: Layout
    batches: Ints
    """[steps, batches_per_step, 2]: each micro-batch's first unit and the one after its last. Fillers have none."""
    targets: Ints
    """[steps, batches_per_step]"""
    tokens: Ints
    """[steps, batches_per_step]"""
    shortest_unit: int
    left_over: Ints
    """The units that are in no step, and join the next window."""
    skipped: frozenset[int] = frozenset()
    """The records that keep their place in the plan, and are left out of their micro-batch."""

    @classmethod
    def of(cls, layout: Layout, batches: Ints, left_over: Ints) -> "Plan":
        sizes = layout.stops - layout.starts
        shortest = int(sizes.argmin())
        return cls(layout, batches, _sums(layout.targets, batches), _sums(sizes, batches), shortest, left_over)

    def __len__(self) -> int:
        return len(self.batches)

    def is_filler(self, step: int, slot: int) -> bool:
        return slot >= self.batches.shape[1] or not self.tokens[step, slot]

    def units(self, step: int, slot: int) -> list[list[RecordSlice]]:
        """A filler borrows the shortest unit: a rank with nothing to train must still run the model."""
        if self.is_filler(step, slot):
            return [self.layout.spans(self.shortest_unit)]
        units = self.layout.spans_of_units(*self.batches[step, slot].tolist())
        if not self.skipped:
            return units
        return [kept for spans in units if (kept := [span for span in spans if span.record not in self.skipped])]

    def records(self, step: int) -> list[int]:
        """Those of all of a step's micro-batches, each once."""
        units = (unit for batch in self.batches[step].tolist() for unit in self.layout.spans_of_units(*batch))
        return list(dict.fromkeys(span.record for unit in units for span in unit))

    def without(self, step: int, records: frozenset[int]) -> "Plan":
        """The plan for one step that skips these records."""
        targets, tokens = self.targets.copy(), self.tokens.copy()
        for slot, batch in enumerate(self.batches[step]):
            for unit in range(*batch):
                spans, own = self.layout.spans(unit), int(self.layout.targets[unit])
                sizes = [span.stop - span.start for span in spans]
                lost = [size for span, size in zip(spans, sizes, strict=True) if span.record in records]
                # In a block of several documents, either each one's first token is no target, or only the block's.
                firsts = len(lost) if own == sum(sizes) - len(sizes) else 0
                targets[step, slot] -= own if len(lost) == len(spans) else sum(lost) - firsts
                tokens[step, slot] -= sum(lost)
        return replace(self, targets=targets, tokens=tokens, skipped=records)


def plan_window(
    layout: Layout, batches_per_step: int, seed: int | None, *, is_last: bool = True, rounds: Ints | None = None
) -> Plan:
    """Full steps, and what remains: as a small step in an epoch's last window, and as leftovers in any other.

    Without a seed everything stays in file order. With the `rounds` of the micro-batches, each is shuffled by itself.
    """
    batches = np.stack([layout.edges[:-1], layout.edges[1:]], axis=1)
    # The packer's last micro-batch is the one that may be small.
    order = permutation(len(batches) - 1, seed, "batches")
    batches[:-1] = batches[order if rounds is None else order[np.argsort(rounds[order], kind="stable")]]
    full, rest = np.split(batches, [(len(batches) - 1) // batches_per_step * batches_per_step])
    if is_last:
        full, rest = np.concatenate([full, fill_last_step(rest, batches_per_step)]), rest[:0]
    left_over = np.concatenate([np.empty(0, np.int64), *(np.arange(*batch) for batch in rest)])
    return Plan.of(layout, full.reshape(-1, batches_per_step, 2), left_over)


def slots_of_rank(batches_per_step: int, rank: int, world_size: int) -> range:
    """A rank's slots in each step. Every rank has as many; those past `batches_per_step` are fillers."""
    return range(rank, -(-batches_per_step // world_size) * world_size, world_size)


def fill_last_step(batches: Ints, batches_per_step: int) -> Ints:
    """Halve the last micro-batches until the count is a multiple of a step. Fillers make up what halving cannot."""
    while missing := -len(batches) % batches_per_step:
        divisible = np.flatnonzero(batches[:, 1] - batches[:, 0] > 1)[-missing:]
        if len(divisible) == 0:
            batches = np.concatenate([batches, np.zeros((missing, 2), np.int64)])
            break
        middles = batches[divisible].sum(axis=1) // 2
        second_halves = np.stack([middles, batches[divisible, 1]], axis=1)
        batches[divisible, 1] = middles
        batches = np.insert(batches, divisible + 1, second_halves, axis=0)
    return batches


def _sums(values: Ints, batches: Ints) -> Ints:
    running = np.concatenate([[0], np.cumsum(values)])
    return np.diff(running[batches]).squeeze(-1)
