"""One rank's micro-batches, from any cursor to the end of its epoch."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple

from lightning_llm.console import say
from lightning_llm.data.corpus import Corpus, OpenWindow
from lightning_llm.data.encoding import Columns
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import derive_seed
from lightning_llm.data.planning.backlog import Backlog, tokens_after
from lightning_llm.data.planning.cursor import Cursor, WindowStart
from lightning_llm.data.planning.leftovers import Leftovers
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.planning.plan import Plan, plan_window, slots_of_rank
from lightning_llm.data.planning.rounds import pack_in_rounds
from lightning_llm.data.planning.window import Window
from lightning_llm.data.prefetch import Background, Unsendable
from lightning_llm.data.skipping import Skipper
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError

_PLACES = 5

Unit = list[Columns]
"""One record, or the pieces of the documents that make up a block."""


OnEveryRank = Callable[[Callable[[], Any]], Any]
"""Does a piece of work that every rank does at this point, and gives its result."""


class Step(NamedTuple):
    """An optimiser step, over all ranks."""

    targets: int
    tokens: int
    before: Cursor
    after: Cursor
    epochs_done: float
    """The epochs that are done once this step is taken, with the fraction of the current one."""
    stats: dict[str, DataStats]
    all_counted: bool
    """Whether `stats` cover the whole epoch."""
    repeat: int = 0
    """How many steps just before this one had the same micro-batches."""


class Piece(NamedTuple):
    """A record in a micro-batch, or the part of a long one that lies there."""

    source: str
    origins: list[tuple[str, int]]
    """Its file and position. A chunk of several documents has those of each."""
    record: int
    """Its number in the window, or in an evaluation."""
    length: int


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch of a plan, not yet read."""

    window: Window
    plan: Plan
    step: int
    slot: int
    seed: int
    """The seed of everything random about this micro-batch."""
    first_record: int = 0
    noted_pieces: list[Piece] | None = None

    @property
    def is_filler(self) -> bool:
        return self.plan.is_filler(self.step, self.slot)

    @property
    def targets(self) -> int:
        return 0 if self.is_filler else int(self.plan.targets[self.step, self.slot])

    @property
    def tokens(self) -> int:
        return 0 if self.is_filler else int(self.plan.tokens[self.step, self.slot])

    @property
    def pieces(self) -> list[Piece]:
        """In the order in which `collate` gets them. A filler has none."""
        if self.noted_pieces is not None:
            return self.noted_pieces
        window, units = self.window, [] if self.is_filler else self.plan.units(self.step, self.slot)
        return [
            Piece(window.source(record), window.origins(record), self.first_record + record, stop - start)
            for unit in units
            for record, start, stop in unit
        ]

    def read(self) -> list[Unit]:
        return [[self.window.piece(*span) for span in unit] for unit in self.plan.units(self.step, self.slot)]

    def places(self) -> list[str]:
        """The file and line of the first few records, for a message."""
        return list(dict.fromkeys(place(*piece.origins[0]) for piece in self.pieces[:_PLACES]))

    def released(self) -> "MicroBatch":
        """The same, for after it has been read: it no longer keeps its window in the cache."""
        return replace(self, window=weakref.proxy(self.window), noted_pieces=self.pieces)


class _Planned(NamedTuple):
    """A window that has been opened, joined to the leftovers that came to it, and planned."""

    start: WindowStart
    leftovers: Leftovers | None
    opened: OpenWindow
    window: Window
    plan: Plan | None
    """Nothing if it has no record."""
    passed_on: Leftovers | None
    share: tuple[float, float]
    """How much of the epoch is done before its steps and after them."""

    def backlog(self, steps: int, done: float) -> Callable[[], Backlog]:
        """Works out the backlog after so many of its steps. Only a checkpoint needs it."""
        assert self.plan is not None
        return partial(self.opened.outlook.backlog, self.window.provenance, self.plan, steps, done)

    def next_epoch(self, start: WindowStart) -> Cursor:
        return Cursor(start, backlog=partial(self.opened.outlook.of_next_epoch, start.tokens, start.carried))


class Stream:
    """Every rank computes the same plans and takes its own slots of them, so ranks exchange nothing."""

    def __init__(
        self, corpus: Corpus, packer: Packer, *, prefetch: bool = True, on_every_rank: OnEveryRank = call
    ) -> None:
        self.last_epoch: int | None = None
        """The run's last epoch, if it is known. Nothing is fetched for the one after it."""
        self.steps_an_epoch: int | None = None
        """If set, each epoch ends after this many steps."""
        self.repeats = 1
        """How many steps in a row take the same micro-batches, with the same seeds."""
        self.skipper = Skipper()
        self._on_every_rank = on_every_rank
        self.corpus = corpus
        self.packer = packer
        self._prefetch = prefetch and corpus.is_worth_prefetching()
        self._background: Background | None = None

    def steps(
        self, cursor: Cursor, batches_per_step: int, rank: int, world: int, taken: int = 0
    ) -> Iterator[tuple[Step, list[MicroBatch]]]:
        """Each step from `cursor` to the end of its epoch, with this rank's micro-batches. `taken` came before."""
        epoch = cursor.start.epoch
        planned = self._first_with_steps(cursor.start, self._leftovers_at(cursor, batches_per_step), batches_per_step)
        if cursor.step_in_window and planned.window.digest != cursor.window_digest:
            raise UserError("The content of train changed after the checkpoint. Put it back, or start a new run.")
        if planned.plan is None and (self.last_epoch is None or epoch < self.last_epoch):
            # All that a change of the mix has left for this epoch were copies.
            yield from self.steps(planned.next_epoch(planned.opened.following), batches_per_step, rank, world, taken)
        while (plan := planned.plan) is not None:
            window, seed = planned.window, self._seed_of(planned.start)
            for turn in range(cursor.step_in_window, len(plan) * self.repeats):
                (index, repeat), taken = divmod(turn, self.repeats), taken + 1
                own = self.skipper.applied(window, plan, index, range(taken - repeat, taken - repeat + self.repeats))
                step, planned = self._step(cursor, planned, own, turn)
                yield step, _micro_batches(window, own, index, seed, rank, world)
                if (cursor := step.after).start.epoch != epoch:
                    return

    def close(self) -> None:
        if self._background is not None:
            self._background.stop()
            self._background = None

    def _step(self, before: Cursor, planned: _Planned, plan: Plan, turn: int) -> tuple[Step, _Planned]:
        """Step number `turn` of a window, and the window that is open after it."""
        epoch, (index, repeat) = planned.start.epoch, divmod(turn, self.repeats)
        after = Cursor(planned.start, turn + 1, before.step_in_epoch + 1, planned.window.digest, planned.leftovers)
        done = self._epochs_done(after, planned.share, len(plan) * self.repeats)
        if after.step_in_epoch == self.steps_an_epoch:
            following = planned.opened.following
            tokens = following.tokens - tokens_after(planned.window.provenance, plan, index + 1)
            after = planned.next_epoch(WindowStart(epoch + 1, ledger_entries=following.ledger_entries, tokens=tokens))
        elif after.step_in_window == len(plan) * self.repeats:
            after, planned = self._leave_window(after, planned, plan.batches.shape[1])
        else:
            after = replace(after, backlog=planned.backlog(index + 1, done - epoch))
        done = done if after.start.epoch == epoch else epoch + 1
        targets, tokens = int(plan.targets[index].sum()), int(plan.tokens[index].sum())
        all_counted = planned.opened.following.epoch != epoch
        return Step(targets, tokens, before, after, done, planned.opened.stats, all_counted, repeat), planned

    def _epochs_done(self, cursor: Cursor, share: tuple[float, float], steps_in_window: int) -> float:
        """The epochs done at `cursor`: by the data, or by the steps if `steps_an_epoch` ends the epoch sooner."""
        epoch, (begin, end) = cursor.start.epoch, share
        by_data = epoch + begin + (end - begin) * cursor.step_in_window / steps_in_window
        return max(by_data, epoch + cursor.step_in_epoch / (self.steps_an_epoch or math.inf))

    def _leave_window(self, cursor: Cursor, planned: _Planned, batches_per_step: int) -> tuple[Cursor, _Planned]:
        """Move past a window's last step. Only the next tells if the epoch ends, as the rest may be all duplicates."""
        if planned.opened.following.epoch == cursor.start.epoch:
            planned = self._first_with_steps(planned.opened.following, planned.passed_on, batches_per_step)
            if planned.plan is not None:
                backlog = planned.backlog(0, planned.share[0])
                return Cursor(planned.start, 0, cursor.step_in_epoch, "", planned.leftovers, backlog), planned
        return planned.next_epoch(planned.opened.following), planned

    def _should_prefetch(self, start: WindowStart) -> bool:
        """A window that a cut epoch never reaches would leave wrong entries in the ledger."""
        within_run = self.last_epoch is None or start.epoch <= self.last_epoch
        return self._prefetch and within_run and self.steps_an_epoch is None

    def _first_with_steps(self, start: WindowStart, leftovers: Leftovers | None, batches_per_step: int) -> _Planned:
        """The first window from `start` on that fills a step, or else the epoch's last."""
        while True:
            planned = self._planned(start, self._open(start), leftovers, batches_per_step)
            if planned.plan or planned.opened.following.epoch != start.epoch:
                return planned
            start, leftovers = planned.opened.following, planned.passed_on

    def _open(self, start: WindowStart) -> OpenWindow:
        opened: OpenWindow = self._on_every_rank(partial(self.corpus.open, start))
        self.close()
        if self._should_prefetch(opened.following):
            try:
                self._background = Background(partial(self.corpus.open, opened.following))
            except Unsendable as error:
                say(str(error))
                self._prefetch = False
        return opened

    def _planned(self, start: WindowStart, opened: OpenWindow, leftovers: Leftovers | None, step_size: int) -> _Planned:
        window = opened.window if leftovers is None else opened.window.after(leftovers.selections(), leftovers.rounds)
        if len(window) == 0:
            return _Planned(start, leftovers, opened, window, None, None, opened.share)
        seed = self._seed_of(start) if self.corpus.options.shuffle else None
        layout, rounds = pack_in_rounds(self.packer, window, seed)
        plan = self.corpus.ordering.plan(layout, step_size, seed, opened.following.epoch != start.epoch, rounds)
        begin, end = opened.share[0] if leftovers is None else leftovers.done, opened.share[1]
        end -= (end - begin) * (1 - int(plan.tokens.sum()) / int((layout.stops - layout.starts).sum()))
        passed_on = Leftovers.of(window, plan, end, self.corpus.folders)
        return _Planned(start, leftovers, opened, window, plan, passed_on, (begin, end))

    def _leftovers_at(self, cursor: Cursor, batches_per_step: int) -> Leftovers | None:
        """The cursor's own, unless they name files in a folder from which the data has moved."""
        if cursor.leftovers is None or cursor.leftovers.folders == self.corpus.folders:
            return cursor.leftovers
        say("The files have moved, so the records that the checkpoint holds are looked up again.")
        epoch, leftovers = cursor.start.epoch, None
        if (start := self.corpus.beginning).epoch != epoch:
            tokens = cursor.start.tokens - sum(
                own.tokens + own.repeated_tokens for own in cursor.start.tallies.values()
            )
            start = WindowStart(
                epoch, ledger_entries=cursor.start.ledger_entries, tokens=tokens, carried=cursor.start.carried
            )
        while start.window < cursor.start.window:
            opened = self._on_every_rank(partial(self.corpus.open, start))
            start, leftovers = opened.following, self._planned(start, opened, leftovers, batches_per_step).passed_on
        return leftovers

    def _seed_of(self, start: WindowStart) -> int:
        return derive_seed(self.corpus.options.seed, start.epoch, start.window)


def evaluation_batches(
    window: Window, packer: Packer, seed: int, rank: int, world: int, first_record: int = 0
) -> Iterator[MicroBatch]:
    """A rank's share of a window in file order. The micro-batches are the same for any number of ranks."""
    if len(window):
        plan = plan_window(packer.for_evaluation().pack(window.lengths, window.targets, None), 1, None)
        for index in slots_of_rank(len(plan), rank, world):
            # A second slot in a step of one is a filler.
            step, slot = (index, 0) if index < len(plan) else (0, 1)
            yield MicroBatch(window, plan, step, slot, derive_seed(seed, "evaluation", index), first_record)


def _micro_batches(window: Window, plan: Plan, step: int, seed: int, rank: int, world: int) -> list[MicroBatch]:
    slots = slots_of_rank(plan.batches.shape[1], rank, world)
    return [MicroBatch(window, plan, step, slot, derive_seed(seed, step, slot)) for slot in slots]
