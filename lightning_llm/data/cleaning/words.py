"""Texts in any script as hashes of their runs of words, computed on whole arrays.

Case, accents, width, punctuation and spacing make no difference. Chinese has no spaces, so each of its characters
counts as a word. In other scripts without spaces, a fixed share of the letters begins one.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import ucd_3_2_0

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.hashing import Ints, scramble

GAP = 4
"""How many empty words stand before each text, and after the last."""

# The low bits of a character's value. That of a character between words is 0.
_BEGINS, _UNSPACED, _EMPTY, _IGNORED, _LETTER = 1, 2, 4, 8, 16
# Unicode keeps U+FDD0 to U+FDEF for a program's internal use.
_EMPTY_WORD = "\ufdd2"
_JOINT = f" {_EMPTY_WORD * GAP} "
# First and last code point, and one in how many of the letters begins a word.
_WITHOUT_SPACES = (
    (0x0E00, 0x0EFF, 3),  # Thai and Lao
    (0x1000, 0x109F, 3),  # Burmese
    (0x1780, 0x17FF, 3),  # Khmer
    (0x3040, 0x30FF, 2),  # Kana
    (0x3400, 0x9FFF, 1),  # Han
    (0x1F000, 0x3FFFF, 1),  # Emoji, and rare Han
)
_WITH_VARIANTS = range(0x3400), range(0xF900, 0x10000)
# So many characters at a time stay in the processor's cache.
_BLOCK = 1 << 17


class Words(NamedTuple):
    """Several texts end to end. Text i has the words from `edges[i] + GAP` to `edges[i + 1]`."""

    hashes: NDArray[np.uint32]
    sums: NDArray[np.uint64]
    """The running sum of the hashes of neighbouring pairs. A run is known by its first word and its pairs."""
    edges: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        joined = _JOINT.join(["", *(text.replace(_EMPTY_WORD, " ") for text in texts), ""])
        words, is_empty = _hashed(joined)
        pairs = scramble(words[:-1].astype(np.uint64) << np.uint64(32) | words[1:], 0)
        return cls(words, np.cumsum(np.concatenate([np.zeros(1, np.uint64), pairs])), np.flatnonzero(is_empty)[::GAP])

    @property
    def counts(self) -> Ints:
        return np.diff(self.edges) - GAP

    def runs(self, length: int) -> NDArray[np.uint64]:
        """The hash of the `length` words from each word on, as far as there are so many."""
        count = max(len(self.sums) - length + 1, 0)
        return self.sums[length - 1 :] - self.sums[:count] + self.hashes[:count]

    def runs_at(self, starts: Ints, length: int) -> NDArray[np.uint64]:
        return np.asarray(self.sums.take(starts + length - 1, mode="clip") - self.sums[starts] + self.hashes[starts])


def _hashed(text: str) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """Each word's hash, which is a sum over its neighbouring characters, and whether it is an empty word."""
    table, last, total = _table(), np.zeros(1, np.uint32), np.zeros(1, np.uint32)
    before, is_empty = [], []
    for start in range(0, len(text), _BLOCK):
        codes = np.frombuffer(text[start : start + _BLOCK].encode("utf-32-le", "surrogatepass"), np.uint32)
        values = np.concatenate([last, table.take(codes)])
        if (ignored := values == _IGNORED).any():
            values = values[~ignored]
        flags = values.astype(np.uint8)
        changes = (flags[1:] ^ flags[:-1]) & (_LETTER | _UNSPACED)
        begins = ((changes | flags[1:] & _BEGINS) != 0) & (flags[1:] != 0)
        terms = np.concatenate([total, values[1:] * (values[:-1] * ~begins >> 5 | 1)])
        sums, starts = np.cumsum(terms, dtype=np.uint32), np.flatnonzero(begins)
        before.append(sums[starts])
        is_empty.append(flags[1:][starts] & _EMPTY != 0)
        last, total = values[-1:], sums[-1:]
    return np.diff(np.concatenate([*before, total])), np.concatenate(is_empty)


@functools.cache
def _table() -> NDArray[np.uint32]:
    """Each code point's value. Every Python has Unicode 3.2, and later characters are taken for letters."""
    codes = np.arange(0x110000, dtype=np.uint64)
    plain = codes.copy()
    for block in _WITH_VARIANTS:
        plain[block.start : block.stop] = [_plain(chr(code)) for code in block]
    values = (scramble(codes, 0) >> np.uint64(32)).astype(np.uint32) & ~np.uint32(31) | _LETTER
    for first, last, one_in in _WITHOUT_SPACES:
        values[first : last + 1] |= _UNSPACED | (codes[first : last + 1] % one_in == 0).astype(np.uint32)
    values[ord(_EMPTY_WORD)] |= _EMPTY | _BEGINS
    values[:2] = 0, _IGNORED
    return np.asarray(values.take(plain.astype(np.int64)), np.uint32)


def _plain(character: str) -> int:
    """The code point without case, accent or width. 0 for what parts words, and 1 for what is passed over."""
    category = ucd_3_2_0.category(character)
    if category == "Cf" or "\u0300" <= character <= "\u036f" or character in "\xad\u3099\u309a\uff9e\uff9f\ufe0f":
        return int(character != "\u200b")
    if category[0] in "PSZ" or category == "Cc":
        return 0
    base = ucd_3_2_0.normalize("NFKD", character)[0].lower()[0]
    return ord(base if base.isalnum() else character)
