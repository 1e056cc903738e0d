"""Running `tokenizers` on texts of any length and number. Given them whole, it needs over 100 bytes for each byte."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# These three sizes are in characters.
_PIECE = 250_000
_BATCH = 1_000_000
_CONTEXT = 256

# The last character of a word, where GPT-2's and BERT's pre-tokenizers both split whatever lies further off.
_WORD_END = re.compile(r"\S(?=[ \r\n])|[a-z](?=[.,;/\"])|[ぁ-ん一-龥](?=[。，、])")
_IMPORTED_BY = os.getpid()


class Piece(NamedTuple):
    """A stretch of a text with its tokens, of which the first `overlap` belong to the piece before."""

    start: int
    text: str
    encoding: Any
    overlap: int

    def ids(self) -> NDArray[np.uint32]:
        return np.array(self.encoding.ids[self.overlap :], np.uint32)

    def offsets(self) -> NDArray[np.int64]:
        """Where each of `ids` starts and stops in the whole text."""
        return self.start + np.array(self.encoding.offsets[self.overlap :], np.int64).reshape(-1, 2)


def tokenise(backend: Any, texts: Sequence[str], *, offsets: bool = False) -> Iterator[Iterator[Piece]]:
    """The pieces of each text, whose ids add up to those of the whole. Use them up before taking the next text's."""
    cuts = [list(_overlapping(backend, text)) for text in texts]
    encodings = run(backend, [piece for parts in cuts for _, piece, _ in parts], offsets=offsets)
    for parts in cuts:
        yield (Piece(start, piece, next(encodings), overlap) for start, piece, overlap in parts)


def run(backend: Any, texts: Sequence[str], *, offsets: bool = False) -> Iterator[Any]:
    """The encoding of each text, a bounded number of characters at a time."""
    ends = itertools.accumulate(map(len, texts))
    for _, group in itertools.groupby(zip(ends, texts, strict=True), lambda pair: pair[0] // _BATCH):
        batch = [text for _, text in group]
        if os.getpid() == _IMPORTED_BY:
            yield from (backend.encode_batch if offsets else backend.encode_batch_fast)(batch, add_special_tokens=False)
        else:
            # A forked child has the parent's thread pool without its threads, and would wait on it for ever.
            yield from (backend.encode(text, add_special_tokens=False) for text in batch)


def cut_at_words(text: str, size: int) -> Iterator[str]:
    """Cut at the first end of a word after every `size` characters."""
    start = 0
    while word_end := _WORD_END.search(text, start + size):
        yield text[start : word_end.end()]
        start = word_end.end()
    yield text[start:]


def joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _overlapping(backend: Any, text: str) -> Iterator[tuple[int, str, int]]:
    """The overlap hides a cut from a tokenizer that marks the start of a text, and shows if a token spans it."""
    start = overlap = 0
    if len(text) > _PIECE:
        for end in list(itertools.accumulate(map(len, cut_at_words(text, _PIECE))))[:-1]:
            around = [text[end - _CONTEXT : end + more] for more in (0, _CONTEXT)]
            before, across = (encoding.ids for encoding in run(backend, around))
            if before == across[: len(before)]:
                yield start, text[start:end], overlap
                start, overlap = end - _CONTEXT, len(before)
    yield start, text[start:], overlap
