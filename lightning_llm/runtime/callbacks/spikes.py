"""Noticing a step whose loss jumps, so that its records can be looked at."""

import statistics
from collections import deque
from collections.abc import Iterable

_WINDOW = 50
_FEWEST = 10
# A spike is this many robust standard deviations above the recent median, and by at least this share of it.
_DEVIATIONS = 8
_LEAST_RISE = 0.2
_MAD_TO_DEVIATION = 1.4826


class SpikeWatch:
    """The median and its absolute deviation stand for the recent steps, since an earlier spike moves neither."""

    def __init__(self, earlier: Iterable[float]) -> None:
        self._losses = deque(earlier, maxlen=_WINDOW)
        self._is_high = False

    def usual_below(self, loss: float) -> float | None:
        """The recent median, if `loss` is the first step of a spike above it."""
        usual = statistics.median(self._losses) if len(self._losses) >= _FEWEST else None
        was_high, self._is_high = self._is_high, False
        # A loss around zero, as in reinforcement learning, says nothing about the data.
        if usual is not None and min(self._losses) > 0:
            spread = _MAD_TO_DEVIATION * statistics.median(abs(each - usual) for each in self._losses)
            self._is_high = loss - usual > max(_DEVIATIONS * spread, _LEAST_RISE * usual)
        self._losses.extend([loss] * (loss == loss))
        return usual if self._is_high and not was_high else None
