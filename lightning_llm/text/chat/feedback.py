"""Records that say more of an answer than which is better: by what margin, or whether one alone is good or bad."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_llm.data.encoding import Example
from lightning_llm.data.sources.source import Source
from lightning_llm.text.chat.conversations import Dialogue, read_dialogue
from lightning_llm.text.chat.examples import PairEncoder
from lightning_llm.text.chat.messages import first_of, malformed
from lightning_llm.text.fields import folded, names_of
from lightning_llm.text.tokenization.spans import Encoded

_TAGS = ("label", "kto_tag")
_GOOD = ("true", "1", "1.0", "yes", "good", "desirable")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable")


class MarginEncoder(PairEncoder):
    """A pair with the `margin` by which its chosen answer should win, which is 0 for a record without one."""

    def fields(self, source: Source) -> tuple[str, ...]:
        return (*super().fields(source), "margin")

    def _example_of(self, record: Any, sides: Sequence[Encoded], source: Source) -> Example:
        given = folded(record).get("margin")
        try:
            margin = 0.0 if given in (None, "") else float(given)
        except (TypeError, ValueError, OverflowError):
            margin = math.nan
        if not abs(margin) <= np.finfo(np.float32).max:
            raise malformed("broken margin", f"margin must be a finite number, and is {given!r:.60}")
        example = self._example(*sides)
        return example._replace(columns={**example.columns, "margin": np.array([margin], np.float32)})


class FeedbackEncoder(PairEncoder):
    """A pair, or a conversation whose last answer is marked good or bad: a pair with one side empty.

    Each answer is a target.
    """

    _wanted = ("prompt", "completion")

    def fields(self, source: Source) -> tuple[str, ...]:
        return (*super().fields(source), *_TAGS)

    def _read(self, record: Any) -> Sequence[Dialogue]:
        if isinstance(record, dict) and first_of(folded(record), "chosen", "rejected") not in (None, ""):
            return super()._read(record)
        return [read_dialogue(record, self._options.templated)]

    def _example_of(self, record: Any, sides: Sequence[Encoded], source: Source) -> Example:
        if len(sides) == 2:
            return self._example(*sides)._replace(targets=2)
        (side,) = sides
        own, other = ("chosen", "rejected") if _is_good(record) else ("rejected", "chosen")
        excess = self._excess(len(side.ids))
        start = excess if self._options.truncation_mode == "keep_end" else 0
        ids, trained = self._cut(side.ids, self._turns(side)[-1:], start)
        found = {own: ids, f"{own}_trained": trained, other: ids[:0], f"{other}_trained": trained[:0]}
        # In a pair's order, so that the same answer with the other mark is no copy of it.
        columns = {name: found[name] for name in ("chosen", "chosen_trained")} | {"shared": np.zeros(1, np.int64)}
        return Example(columns | found, len(ids), 1, side.notes + ("truncated",) * bool(excess))


def _is_good(record: Any) -> bool:
    fields = folded(record) if isinstance(record, dict) else {}
    if (tag := first_of(fields, *_TAGS)) is None:
        raise malformed("no label", f"looked for label, kto_tag, or chosen and rejected, and found {names_of(fields)}")
    if (word := str(tag).strip().lower()) not in (*_GOOD, *_BAD):
        raise malformed("broken label", f"a label must be true or false, and is {tag!r:.60}")
    return word in _GOOD
