"""Tokenising text whose stretches matter, and in which a control token's string may be only text."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.text.bulk import RENAMED, rename_tokens

Span = tuple[int, int]

# Unicode keeps U+FDD0 to U+FDEF for a program's internal use.
ESCAPE = "\ufdd0"
"""Stands inside a control token's string to make it text."""
_AT_ONCE = 256
_IMPORTED_BY = os.getpid()


class Rendered(NamedTuple):
    """A whole conversation and its trained turns, in characters. Without turns, the ids will tell where they are."""

    text: str
    turns: list[Span] | None
    notes: tuple[str, ...] = ()


class Encoded(NamedTuple):
    """The same in tokens."""

    ids: NDArray[np.int64]
    turns: list[Span] | None
    notes: tuple[str, ...] = ()


def any_of(strings: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of the strings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


class SpanTokenizer:
    """Each text is tokenised whole, as `apply_chat_template` does. A token that overlaps a turn belongs to it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, controls: Collection[str]) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"{type(tokenizer).__name__} gives no offsets. Chat data needs one with a tokenizer.json.")
        self._spec: str = tokenizer.backend_tokenizer.to_str()
        self._controls = frozenset(controls).intersection(tokenizer.get_added_vocab())
        self._control = any_of(self._controls)

    def encode(self, texts: Sequence[Rendered]) -> list[Encoded]:
        backend, _ = _backend(self._spec, frozenset())
        encoded = []
        for start in range(0, len(texts), _AT_ONCE):
            some = texts[start : start + _AT_ONCE]
            for rendered, encoding in zip(some, _run(backend, [each.text for each in some]), strict=True):
                escaped = ESCAPE in rendered.text
                encoded.append(
                    self._with_escapes(rendered) if escaped else _in_tokens(rendered, encoding, encoding.ids)
                )
        return encoded

    def _with_escapes(self, rendered: Rendered) -> Encoded:
        """The real control tokens go by other names for once, so their usual strings are split like any text."""
        backend, true_ids = _backend(self._spec, self._controls)
        edges = [0, *(edge for turn in rendered.turns or () for edge in turn), len(rendered.text)]
        pieces = [rendered.text[start:stop] for start, stop in pairwise(edges)]
        pieces = [self._control.sub(rf"{RENAMED}\g<0>", piece).replace(ESCAPE, "") for piece in pieces]
        moved = list(accumulate(map(len, pieces)))
        (encoding,) = _run(backend, ["".join(pieces)])
        renamed = rendered._replace(turns=list(zip(moved[::2], moved[1::2], strict=False)))
        return _in_tokens(renamed, encoding, [true_ids.get(token, token) for token in encoding.ids])


def _in_tokens(rendered: Rendered, encoding: Any, ids: list[int]) -> Encoded:
    turns = None
    if rendered.turns is not None:
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        turns = [(int(stops.searchsorted(a, "right")), int(starts.searchsorted(b))) for a, b in rendered.turns]
    return Encoded(np.array(ids, np.int64), turns, rendered.notes)


def _run(backend: Any, texts: list[str]) -> list[Any]:
    if os.getpid() == _IMPORTED_BY:
        return list(backend.encode_batch(texts, add_special_tokens=False))
    # A forked child has the parent's thread pool without its threads.
    return [backend.encode(text, add_special_tokens=False) for text in texts]


@functools.lru_cache(maxsize=4)
def _backend(spec: str, renamed: frozenset[str]) -> tuple[Any, dict[int, int]]:
    """A bare tokenizer, and the true id of each added token, since a new name moves it."""
    parts = orjson.loads(spec) | {"truncation": None, "padding": None, "post_processor": None}
    rename_tokens(parts, renamed)
    backend: Any = Tokenizer.from_str(orjson.dumps(parts).decode())
    return backend, {backend.token_to_id(token["content"]): token["id"] for token in parts["added_tokens"]}
