"""Transcripts as labels: folding, the `chars` tokenizer, and the frames that CTC needs."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_llm.console import say
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.errors import UserError
from lightning_llm.text.tokenization.bulk import BulkTokenizer

Labels = NDArray[np.int32]

_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# Among code points, ASCII's "start of text" and "end of text" stand for BOS and EOS. Folding removes both from a text.
_START, _END = "\x02", "\x03"
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_NOT_IN_A_WORD = re.compile(r"(?<!\w)'|'(?!\w)|[^\w\s']|_")


def fold(text: str, *, lowercase: bool = False, strip_punctuation: bool = False) -> str:
    """Composed characters with single spaces between words. An apostrophe inside a word is no punctuation."""
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    if strip_punctuation:
        text = _NOT_IN_A_WORD.sub(lambda match: _unpunctuated(match[0]), text.replace("’", "'"))
    return " ".join((text.lower() if lowercase else text).split())


def frames_for_ctc(labels: NDArray[Any], subsampling: int) -> int:
    """The fewest input frames that can spell `labels`: an output for each, and a blank between equal neighbours."""
    outputs = len(labels) + int(np.count_nonzero(labels[1:] == labels[:-1]))
    return (outputs - 1) * subsampling + 1


def char_tokenizer(alphabet: Iterable[str]) -> PreTrainedTokenizerBase:
    """Padding is id 0. The characters follow the special tokens in the order of their code points."""
    symbols = [*_SPECIAL.values(), *sorted({" ", *alphabet} - {_START, _END})]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[], unk_token=_SPECIAL["unk_token"]))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **_SPECIAL)


def characters_of(tokenizer: object) -> set[str]:
    """The alphabet of a `char_tokenizer`. Empty for any other tokenizer."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return set()
    characters = {symbol for symbol in tokenizer.get_vocab() if len(symbol) == 1}
    return characters if tokenizer_digest(char_tokenizer(characters)) == tokenizer_digest(tokenizer) else set()


class Labeller:
    """Gives a tokenizer's ids. Without one it gives code points, as the alphabet is yet to be read from the data."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, add_bos: bool, add_eos: bool) -> None:
        self.key = (None if tokenizer is None else tokenizer_digest(tokenizer), add_bos, add_eos)
        self.unknown = None if tokenizer is None else tokenizer.unk_token_id
        self._bulk = None if tokenizer is None else BulkTokenizer(tokenizer, use_tokie=False)
        self._opening = np.array([_marker(tokenizer, "bos", "cls", _START)] if add_bos else [], np.int32)
        self._closing = np.array([_marker(tokenizer, "eos", "sep", _END)] if add_eos else [], np.int32)

    def encode(self, texts: Sequence[str]) -> list[Labels]:
        """A text that gives no id gets no BOS or EOS either."""
        if self._bulk is None:
            encoded = [np.frombuffer(text.encode("utf-32-le", "replace"), "<i4") for text in texts]
        else:
            encoded = [ids.astype(np.int32) for ids in self._bulk.encode(texts)]
        return [np.concatenate([self._opening, ids, self._closing]) if len(ids) else ids for ids in encoded]


class CodePoints:
    """Turns a `Labeller`'s code points into the ids of a `char_tokenizer`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ids = {ord(symbol): number for symbol, number in tokenizer.get_vocab().items() if len(symbol) == 1}
        ids |= {ord(_START): tokenizer.bos_token_id, ord(_END): tokenizer.eos_token_id}
        self._unknown = tokenizer.unk_token_id
        self._table = np.full(max(ids) + 2, self._unknown, np.int32)
        self._table[list(ids)] = list(ids.values())

    def __call__(self, points: Labels) -> Labels:
        ids = self._table.take(points, mode="clip")
        for point in points[ids == self._unknown].tolist():
            _warn_of(chr(point))
        return ids


@cache
def _warn_of(character: str) -> None:
    say(f"{character!r} is not in the alphabet that the model learns, so the loss takes it as <unk>.")


def _unpunctuated(symbol: str) -> str:
    if not unicodedata.category(symbol).startswith("P"):
        return symbol
    # Chinese and Japanese put no space where a mark was.
    return "" if unicodedata.east_asian_width(symbol) in "WF" else " "


def _marker(tokenizer: PreTrainedTokenizerBase | None, role: str, else_role: str, code_point: str) -> int:
    if tokenizer is None:
        return ord(code_point)
    for name in (role, else_role):
        if (found := getattr(tokenizer, f"{name}_token_id")) is not None:
            return int(found)
    raise UserError(f"add_{role} is on, but the tokenizer has no {role.upper()} token. Turn it off.")
