"""The note that travels with a batch, under its key `slot`, and says where it stands in the plan."""

from collections.abc import Mapping
from typing import Any

from lightning_llm.data.stats import Tallies
from lightning_llm.data.stream import Job, Step


# A plain class: Lightning would look inside a dataclass or a tuple for tensors to move, on every batch.
class Slot:
    """`step` is set in training; `source`, `tallies` and the hash `content` describe the evaluation so far.

    A loader hands out its batches in groups, by default of one. `ahead` holds the others for the first of a group,
    and is None for those.
    """

    def __init__(
        self,
        job: Job,
        step: Step | None = None,
        *,
        ends_step: bool = False,
        source: str = "",
        tallies: Tallies | None = None,
        content: int = 0,
    ) -> None:
        self.job = job
        self.step = step
        self.ends_step = ends_step
        self.source = source
        self.tallies = tallies or {}
        self.content = content
        self.ahead: list[Any] | None = []


def slot_of(batch: Any) -> Slot | None:
    """Nothing for a batch from a user's own DataLoader."""
    slot = batch.get("slot") if isinstance(batch, Mapping) else None
    return slot if isinstance(slot, Slot) else None


def step_of(batch: Any) -> Step | None:
    slot = slot_of(batch)
    return slot.step if slot else None
