"""Where training stands in the data. It is the same on every rank, whatever their number."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lightning_llm.data.planning.backlog import Backlog
from lightning_llm.data.planning.leftovers import Leftovers
from lightning_llm.data.planning.stages import Stage
from lightning_llm.data.stats import DataStats


@dataclass(frozen=True)
class WindowStart:
    """All that it takes to open a window without opening those before it."""

    epoch: int = 0
    window: int = 0
    ledger_entries: int = 0
    tallies: dict[str, DataStats] = field(default_factory=dict)
    """Each source's counts over the epoch's earlier windows. Checkpoints store them under this name."""
    done: float = 0.0
    """The share of the epoch that those windows were."""
    places: tuple[int, ...] = ()
    """How far each source of a mix has been read."""
    tokens: int = 0
    """Those of all the run's earlier windows, by which weights follow their schedule."""
    due: tuple[float, ...] = ()
    """What such weights have asked of each source in this epoch."""
    carried: tuple[tuple[int, ...], ...] = ()
    """For each lane of a mix, the pass that the epoch before left unfinished, if any: its epoch, lap, shard and row."""


@dataclass(frozen=True)
class Cursor:
    """The next optimiser step to take."""

    start: WindowStart = field(default_factory=WindowStart)
    step_in_window: int = 0
    step_in_epoch: int = 0
    window_digest: str = ""
    """A digest of the window's examples, to tell whether `step_in_window` still means the same."""
    leftovers: Leftovers | None = None
    """What the window has from those before it."""
    backlog: "Callable[[], Backlog] | None" = field(default=None, compare=False, repr=False)
    """Works out what is still to come, so that a checkpoint can be resumed with another mix."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"backlog": None}

    def to_plain(self) -> dict[str, Any]:
        """The cursor as plain values for a checkpoint, without `DataStats.missed`, which only evaluation reads."""
        bare, left_out = replace(self, backlog=None), ("missed", "backlog")
        return asdict(bare, dict_factory=lambda fields: {name: value for name, value in fields if name not in left_out})

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Cursor":
        by_source = {label: DataStats(**stats) for label, stats in plain["start"]["tallies"].items()}
        start = WindowStart(**{**plain["start"], "tallies": by_source})
        leftovers = Leftovers(**plain["leftovers"]) if plain.get("leftovers") else None
        return cls(**{**plain, "start": start, "leftovers": leftovers})


def first_cursor(stage: Stage | None) -> Cursor:
    """That of the first step of a stage, or of the run."""
    if stage is None or (left := stage.backlog) is None:
        return Cursor()
    start = WindowStart(left.epoch, left.window, left.ledger_entries, done=left.done, tokens=left.tokens)
    return Cursor(start, 0, stage.step_in_epoch, backlog=lambda: left)
