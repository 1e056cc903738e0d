"""Learning-rate schedules, as a factor on the peak rate."""

import math
from dataclasses import dataclass
from typing import Literal

from lightning_llm.errors import require_choice, require_not_negative, require_share

ScheduleName = Literal["constant", "linear", "cosine", "wsd", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay towards `min_lr_ratio`. No step has a rate of zero, so none is wasted."""

    name: ScheduleName
    warmup_steps: float
    min_lr_ratio: float
    decay_share: float

    def __post_init__(self) -> None:
        require_choice(ScheduleName, schedule=self.name)
        require_not_negative(warmup_steps=self.warmup_steps)
        require_share(min_lr_ratio=self.min_lr_ratio, decay_share=self.decay_share)

    @property
    def needs_length(self) -> bool:
        return self.name in ("linear", "cosine", "wsd") or 0 < self.warmup_steps < 1

    def factor(self, step: int, total: float) -> float:
        """For the step that follows `step` finished ones, in a run of `total`."""
        warmup = self.warmup_steps * total if 0 < self.warmup_steps < 1 else self.warmup_steps
        if step < warmup:
            return min((step + 1) / warmup, 1.0)
        if self.name == "constant":
            return 1.0
        if self.name == "inverse_sqrt":
            return max(math.sqrt(max(warmup, 1) / max(step, 1)), self.min_lr_ratio)
        start = max(warmup, total * (1 - self.decay_share)) if self.name == "wsd" else warmup
        done = min((step - start) / (total - start), 1.0) if start < min(step, total) else 0.0
        height = (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * height
