"""The contest for `best/`: which metric decides it, and which scores can be compared."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from lightning_llm.errors import UserError, require_choice, suggestion

MonitorMode = Literal["min", "max"]
Score = dict[str, Any]
"""The content of `best.json`: `step`, `val/loss`, and the `val_tokens` and `val_content` of the validation set.

If another metric decides, it also has that one, its name under `monitor`, and `monitor_mode`.
"""

_LOSS = "val/loss"
_LOWER_IS_BETTER = re.compile(r"(\A|_)(loss|wer|cer|kl|nll|errors?|error_rate|perplexity|bits_per_byte|mse|mae)\Z")


class Monitor(NamedTuple):
    name: str = _LOSS
    mode: MonitorMode = "min"

    @classmethod
    def of(cls, name: str, mode: MonitorMode | None) -> "Monitor":
        require_choice(MonitorMode, monitor_mode=mode or "min")
        if not name.startswith("val"):
            raise UserError(f"monitor is {name}, but best/ follows a metric of validation, such as val/{name}.")
        return cls(name, mode or ("min" if _LOWER_IS_BETTER.search(name.rpartition("/")[2]) else "max"))

    def score(self, metrics: Mapping[str, float]) -> Score:
        own = {} if self == Monitor() else {"monitor": self.name, "monitor_mode": self.mode}
        return {name: metrics[name] for name in (_LOSS, self.name) if name in metrics} | own

    def require_among(self, logged: Collection[str]) -> None:
        """A module of the user's need not log the default."""
        known = [name for name in logged if name.startswith("val")]
        if self.name not in (_LOSS, *known):
            hint = suggestion(self.name, known)
            raise UserError(f"monitor is {self.name}, but validation logs {', '.join(known)}.{hint}")


def beats(score: Score, best: Score) -> bool:
    return _cost(score) < (_cost(best) if best and is_same_contest(best, score) else math.inf)


def is_same_contest(earlier: Score, score: Score) -> bool:
    """Whether two scores are of one metric and one validation set. The first release's have no `val_content`."""
    is_of_same_data = all(earlier[key] == score.get(key) for key in ("val_tokens", "val_content") if key in earlier)
    return is_of_same_data and _monitor_of(earlier) == _monitor_of(score)


def _monitor_of(score: Score) -> Monitor:
    return Monitor(score.get("monitor", _LOSS), score.get("monitor_mode", "min"))


def _cost(score: Score) -> float:
    name, mode = _monitor_of(score)
    return float(score.get(name, math.nan)) * (1 if mode == "min" else -1)
