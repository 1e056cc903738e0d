"""What the weights ask of each source, by the clock: the tokens that all weighted sources have given in the epoch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Beyond any run, and small enough that floats still tell its tokens apart.
_NEVER = 2.0**50


class FixedDemand:
    """A source is known by its place among the weighted ones."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._shares = [weight / sum(weights) for weight in weights]

    def tokens(self, source: int, clock: float) -> float:
        """What a source should have given by then."""
        return self._shares[source] * clock

    def clock(self, source: int, tokens: float) -> float:
        """When a source should have given so many, or when its weight has fallen to zero for good."""
        return tokens / self._shares[source]

    def span(self, source: int, tokens: float) -> float:
        """How long it takes from now to ask for so many more."""
        return tokens / self._shares[source]

    def within(self, source: int, span: float) -> float:
        """What is asked for in so long from now."""
        return self._shares[source] * span

    def turns(self, clock: float) -> Floats:
        """Where the shares change between now and `clock`, as shares of that time."""
        return np.empty(0)

    def moments(self, source: int, clock: float, given: Floats) -> Floats:
        """By when, as a share of the time up to `clock`, a source gives these shares of its tokens."""
        return given

    def due(self, clock: float) -> tuple[float, ...]:
        """What the next window must be told."""
        return ()


class ScheduledDemand:
    """As `FixedDemand`, for stretches of the run that begin at `starts` and have `shares` of their own.

    Now is `clock`, with `run_tokens` behind it and `due` asked of the sources so far. Where quotas add tokens, the run
    moves on by `pace` for each token of the clock.
    """

    def __init__(
        self, starts: Floats, shares: Floats, run_tokens: int, clock: int, due: Sequence[float], pace: float
    ) -> None:
        current = int(starts.searchsorted(run_tokens, "right")) - 1
        self._now = clock
        self._clocks = clock + np.concatenate([[0], np.ceil((starts[current + 1 :] - run_tokens) / pace), [_NEVER]])
        asked = np.cumsum(shares[:, current:] * np.diff(self._clocks), axis=1)
        self._due = np.pad(asked, ((0, 0), (1, 0))) + np.array(due or [0.0] * len(shares))[:, None]

    def tokens(self, source: int, clock: float) -> float:
        return float(np.interp(clock, self._clocks, self._due[source]))

    def clock(self, source: int, tokens: float) -> float:
        due = self._due[source]
        after = int(due.searchsorted(tokens := min(tokens, due[-1])))
        before = max(after - 1, 0)
        return float(np.interp(tokens, due[before : after + 1], self._clocks[before : after + 1]))

    def span(self, source: int, tokens: float) -> float:
        return self.clock(source, self._due[source][0] + tokens) - self._now

    def within(self, source: int, span: float) -> float:
        return self.tokens(source, self._now + math.ceil(span)) - float(self._due[source][0])

    def turns(self, clock: float) -> Floats:
        between = self._clocks[(self._clocks > self._now) & (self._clocks < clock)]
        return np.asarray((between - self._now) / (clock - self._now or 1))

    def moments(self, source: int, clock: float, given: Floats) -> Floats:
        times = np.concatenate([[0], self.turns(clock), [1]])
        asked = np.interp(self._now + times * (clock - self._now), self._clocks, self._due[source])
        return np.interp(asked[0] + given * (asked[-1] - asked[0]), asked, times) if asked[-1] > asked[0] else given

    def due(self, clock: float) -> tuple[float, ...]:
        return tuple(self.tokens(source, clock) for source in range(len(self._due)))


Demand = FixedDemand | ScheduledDemand
