"""The labels of a classifier: finding them in the data, and turning a record's label into a target and back."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_llm.errors import UserError, suggestion

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE: ProblemType = "single_label_classification"
MULTI: ProblemType = "multi_label_classification"
_WHOLE = re.compile(r"(-?\d+)\.0*")
_SHOWN = 12


@dataclass(frozen=True)
class Labels:
    """A record's label is one of `names`, or the number of one. Several are a list of those, or of flags."""

    names: tuple[str, ...]
    problem_type: ProblemType
    takes_flags: bool = True
    """Whether a list of a 0 or a 1 for each name is flags. For two names, `[0, 1]` could also be both numbers."""

    @classmethod
    def of(cls, head: Mapping[str, Any]) -> "Labels":
        return cls(tuple(head["labels"]), head["problem_type"])

    def target(self, label: Any) -> NDArray[np.float32]:
        """A value for each name: 1 where the record has that label, or the number to predict. Raises ValueError."""
        given = label if isinstance(label, list) else [label]
        if self.problem_type == "regression":
            if len(given) != len(self.names) or None in (numbers := list(map(_number, given))):
                raise ValueError(f"a label must be {len(self.names)} finite number(s), and is {label!r:.60}")
            return np.array(numbers, np.float32)
        if self.takes_flags and isinstance(label, list) and len(label) == len(self.names) and _are_flags(label):
            target = np.array(label, np.float32)
        else:
            target = np.zeros(len(self.names), np.float32)
            target[list(map(self._place, given))] = 1
        if self.problem_type == SINGLE and target.sum() != 1:
            raise ValueError(f"a record must have one label, and has {label!r:.60}")
        return target

    def said(self, values: Sequence[float]) -> Any:
        """The label that a target, or a model's probabilities, stand for."""
        if self.problem_type == "regression":
            return float(values[0]) if len(values) == 1 else list(map(float, values))
        if self.problem_type == SINGLE:
            return self.names[int(np.argmax(values))]
        return [name for name, value in zip(self.names, values, strict=True) if value > 0.5]

    def _place(self, label: Any) -> int:
        if (name := name_of(label)) in self.names:
            return self.names.index(name)
        # Where names are numbers themselves, another number is no place among them.
        if name.isdecimal() and int(name) < len(self.names) and not all(map(_is_number, self.names)):
            return int(name)
        known = ", ".join(self.names[:_SHOWN]) + ", ..." * (len(self.names) > _SHOWN)
        raise ValueError(f'"{name:.60}" is not one of {known}.{suggestion(name, self.names)}')


def find_labels(
    placed: Sequence[tuple[Any, str]], names: Sequence[str] | None, problem_type: ProblemType | None, own: Labels | None
) -> Labels:
    """From each distinct label with its first place, and the user's settings. The model's `own` stay if they suit."""
    labels = _inferred([label for label, _ in placed], names, problem_type, own)
    for label, place in placed:
        try:
            labels.target(label)
        except ValueError as error:
            way_out = "Mend the record, or set both labels and problem_type, which leaves such records out"
            raise UserError(f"{place}: {error}. {way_out}.") from error
    return labels


def _inferred(
    found: Collection[Any], names: Sequence[str] | None, problem_type: ProblemType | None, own: Labels | None
) -> Labels:
    lists = [label for label in found if isinstance(label, list)]
    sizes = set(map(len, lists))
    is_flags = len(lists) == len(found) and len(sizes) == 1 and min(sizes) > 1 and all(map(_are_flags, lists))
    values = {name_of(value) for label in found for value in (label if isinstance(label, list) else [label])}
    # A stray word among measurements is a fault, and must not turn each of them into a class.
    numbers = list(map(float, filter(_is_number, values)))
    is_measured = 2 * len(numbers) > len(values) and not all(map(float.is_integer, numbers))
    kind = problem_type or ("regression" if is_measured and not names else MULTI if lists else SINGLE)
    if kind == "regression" or is_flags:
        count = max(sizes, default=1)
        seen = ["score"] if count == 1 else list(map(str, range(count)))
    else:
        seen = sorted(values, key=float) if all(map(_is_number, values)) else sorted(values)
    if not names and own is not None and own.problem_type == kind:
        is_numbered = seen == list(map(str, range(len(own.names)))) or len(seen) == len(own.names) == 1
        names = own.names if is_numbered or set(seen) <= set(own.names) else None
    if len(chosen := tuple(names or seen)) < 2 and kind != "regression":
        raise UserError(
            f"Every record of train has the label {', '.join(chosen) or '[]'}. A classifier needs at least two."
        )
    return Labels(chosen, kind, is_flags or not lists)


def name_of(label: Any) -> str:
    """The same name for 3, 3.0 and "3", and for a truth value however its file spells it."""
    text = str(label).strip()
    if text in ("True", "False", "TRUE", "FALSE"):
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _are_flags(values: list[Any]) -> bool:
    return all(not isinstance(value, str) and value in (0, 1) for value in values)


def _is_number(value: Any) -> bool:
    return _number(value) is not None


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and abs(number) <= float(np.finfo(np.float32).max) else None
