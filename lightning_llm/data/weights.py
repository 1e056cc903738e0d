"""Weights that follow a schedule: points of a place in the run and a weight, with straight lines between them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.sizes import parse_count
from lightning_llm.errors import UserError, require_positive

Points = list[list[float | str]]
Weight = float | Points

# A slope becomes this many level steps.
_STEPS_OF_A_SLOPE = 32
_FORM = "A schedule is a list of [place, weight], such as [[80%, 1], [90%, 5]] or [[0, 1], [8B, 5]]."


def require_weight(weight: Weight | None) -> None:
    if not isinstance(weight, list | tuple):
        require_positive(weight=weight)
        return
    if not weight or not all(isinstance(point, list | tuple) and len(point) == 2 for point in weight):
        raise UserError(f"weight is {weight}. {_FORM}")
    if not all(isinstance(value, int | float) and 0 <= value < np.inf for _, value in weight):
        raise UserError(f"weight is {weight}, but each weight must be a number, zero or above. {_FORM}")
    for place, _ in weight:
        _place(place)


def in_tokens(weight: Weight | None, max_tokens: int | None, source: object) -> Any:
    """The same weight, with the places of a schedule as numbers of tokens."""
    if not isinstance(weight, list | tuple):
        return weight
    places = [_place(place) for place, _ in weight]
    if max_tokens is None and any(0 < place <= 1 for place in places):
        raise UserError(
            f"The weight of {source} changes at a share of the run, whose length in tokens is not known. "
            "Set the model's max_tokens, or give each place as a number of tokens, such as 8B."
        )
    tokens = [round(place * (max_tokens or 0) if place <= 1 else place) for place in places]
    if tokens != sorted(tokens):
        raise UserError(f"The weight of {source} is {weight}, but its places must be in the order of the run.")
    return [[place, float(value)] for place, (_, value) in zip(tokens, weight, strict=True)]


def shares_over_run(weights: Sequence[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The tokens at which each stretch of the run begins, and the [sources, stretches] shares in it.

    `weights` are as `in_tokens` gives them. The last stretch has no end.
    """
    curves = [np.array(weight if isinstance(weight, list) else [[0, weight]], np.float64).T for weight in weights]
    starts: list[float] = []
    for begin, end in pairwise(knots := np.unique(np.concatenate([[0], *(places for places, _ in curves)]))):
        is_level = all(len(set(np.interp([begin + 0.25, end - 0.25], *curve))) == 1 for curve in curves)
        starts += np.linspace(begin, end, 1 if is_level else _STEPS_OF_A_SLOPE, endpoint=False).tolist()
    edges = np.array([*starts, knots[-1], knots[-1] + 1])
    values = np.array([np.interp((edges[:-1] + edges[1:]) / 2, *curve) for curve in curves])
    if not (totals := values.sum(axis=0)).all():
        raise UserError(f"After {edges[totals.argmin()]:,.0f} tokens every weight is zero. Give some source one there.")
    return edges[:-1], values / totals


def mean_weights(weights: Sequence[Any], max_tokens: int | None) -> list[float]:
    """The shares of the whole run. Without its length, the last stretch counts as much as all before it."""
    starts, shares = shares_over_run(weights)
    end = max_tokens or 2 * starts[-1] or 1
    return list(map(float, shares @ np.diff(np.append(starts.clip(max=end), end)) / end))


def _place(given: float | str) -> float:
    """A share of the run, or above 1 a number of tokens."""
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return parse_count("A place in a weight's schedule", given)
    if not 0 <= number <= (1 if text.endswith("%") else 1e18):
        raise UserError(f"A place in a weight's schedule is {given}, which is not within the run. {_FORM}")
    return number
