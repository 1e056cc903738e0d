"""Tokenising text whose stretches matter, and in which a control token's string may be only text."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.text.tokenization.bulk import RENAMED, rename_tokens
from lightning_llm.text.tokenization.pieces import Piece, joined, tokenise

Span = tuple[int, int]

# Unicode keeps U+FDD0 to U+FDEF for a program's internal use.
ESCAPE = "\ufdd0"
"""The character that is put inside a control token's string to make it text."""


class Rendered(NamedTuple):
    """A whole conversation and its trained turns, in characters. Without turns, the ids will tell where they are."""

    text: str
    turns: list[Span] | None
    notes: tuple[str, ...] = ()


class Encoded(NamedTuple):
    """A whole conversation and its trained turns, in tokens."""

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
        plain = tokenise(backend, [each.text for each in texts if ESCAPE not in each.text], offsets=True)
        return [self._with_escapes(each) if ESCAPE in each.text else _in_tokens(each, next(plain)) for each in texts]

    def _with_escapes(self, rendered: Rendered) -> Encoded:
        """The real control tokens go by other names for once, so their usual strings are split like any text."""
        backend, true_ids = _backend(self._spec, self._controls)
        edges = [0, *(edge for turn in rendered.turns or () for edge in turn), len(rendered.text)]
        pieces = [rendered.text[start:stop] for start, stop in pairwise(edges)]
        pieces = [self._control.sub(rf"{RENAMED}\g<0>", piece).replace(ESCAPE, "") for piece in pieces]
        moved = list(accumulate(map(len, pieces)))
        renamed = rendered._replace(turns=list(zip(moved[::2], moved[1::2], strict=False)))
        encoded = _in_tokens(renamed, next(tokenise(backend, ["".join(pieces)], offsets=True)))
        added = np.flatnonzero(np.isin(encoded.ids, list(true_ids)))
        encoded.ids[added] = [true_ids[token] for token in encoded.ids[added].tolist()]
        return encoded


def _in_tokens(rendered: Rendered, pieces: Iterable[Piece]) -> Encoded:
    """A turn's edge is the number of tokens that lie before it, summed over the pieces."""
    edges = np.array(rendered.turns or [], np.int64).reshape(-1, 2).T
    ids, firsts, lasts = [], np.zeros_like(edges[0]), np.zeros_like(edges[1])
    for piece in pieces:
        ids.append(piece.ids())
        starts, stops = piece.offsets().T
        firsts += stops.searchsorted(edges[0], "right")
        lasts += starts.searchsorted(edges[1])
    turns = None if rendered.turns is None else list(zip(firsts.tolist(), lasts.tolist(), strict=True))
    return Encoded(joined(ids).astype(np.int64), turns, rendered.notes)


@functools.lru_cache(maxsize=4)
def _backend(spec: str, renamed: frozenset[str]) -> tuple[Any, dict[int, int]]:
    """A bare tokenizer, and the true id of each added token, since a new name moves it."""
    parts = orjson.loads(spec) | {"truncation": None, "padding": None, "post_processor": None}
    rename_tokens(parts, renamed)
    backend: Any = Tokenizer.from_str(orjson.dumps(parts).decode())
    return backend, {backend.token_to_id(token["content"]): token["id"] for token in parts["added_tokens"]}
