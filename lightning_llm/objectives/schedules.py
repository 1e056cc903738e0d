"""Learning-rate schedules, as a factor on the peak rate."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from lightning_llm.errors import UserError, suggestion

ScheduleName = Literal["constant", "linear", "cosine", "wsd", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay towards `min_lr_ratio`. No step has a rate of zero, so none is wasted."""

    name: ScheduleName
    warmup_steps: float
    min_lr_ratio: float
    decay_share: float

    def __post_init__(self) -> None:
        names = get_args(ScheduleName)
        if self.name not in names:
            raise UserError(f"schedule is {self.name!r}, not one of {', '.join(names)}.{suggestion(self.name, names)}")
        if not self.warmup_steps >= 0:
            raise UserError(f"warmup_steps is {self.warmup_steps}, but it must be zero or above.")
        for setting in ("min_lr_ratio", "decay_share"):
            if not 0 <= getattr(self, setting) <= 1:
                raise UserError(f"{setting} is {getattr(self, setting)}, but it must be a share from 0 to 1.")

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
