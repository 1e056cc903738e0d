"""The note that travels with a batch, under its key `batch_info`, and says where it stands in the plan."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_llm.data.stats import StatsBySource
from lightning_llm.data.stream import MicroBatch, Step


# A plain class: Lightning would look inside a dataclass or a tuple for tensors to move, on every batch.
class BatchInfo:
    """`step` is set in training; `source`, `stats` and the hash `content` describe the evaluation so far.

    A loader hands out its batches in groups, by default of one. `ahead` holds the others for the first of a group,
    and is None for those. A batch can be split by records only if it has `sequences_a_record` for each of its
    `records`, or for each of their `pieces`.

    A run's first batch has `worst`, which makes the largest micro-batch of the run. That one's info `is_trial`, and
    nothing that is computed from it may be kept.
    """

    def __init__(
        self,
        micro_batch: MicroBatch,
        step: Step | None = None,
        *,
        ends_step: bool = False,
        source: str = "",
        stats: StatsBySource | None = None,
        content: int = 0,
    ) -> None:
        self.micro_batch = micro_batch
        self.step = step
        self.ends_step = ends_step
        self.source = source
        self.stats = stats or {}
        self.content = content
        self.ahead: list[Any] | None = []
        self.records = self.pieces = 0
        self.sequences_a_record = 1
        self.worst: Callable[[], Any] | None = None
        self.is_trial = False


def info_of(batch: Any) -> BatchInfo | None:
    """Nothing for a batch from a user's own DataLoader."""
    info = batch.get("batch_info") if isinstance(batch, Mapping) else None
    return info if isinstance(info, BatchInfo) else None


def step_of(batch: Any) -> Step | None:
    info = info_of(batch)
    return info.step if info else None
