"""Transcripts as labels, and the frames that CTC needs for them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.characters import END, START, ids_of_characters
from lightning_llm.console import say
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.errors import UserError
from lightning_llm.text.tokenization.bulk import BulkTokenizer

Labels = NDArray[np.int32]


def frames_for_ctc(labels: NDArray[Any], subsampling: int) -> int:
    """The fewest input frames that can spell `labels`: an output for each, and a blank between equal neighbours."""
    outputs = len(labels) + int(np.count_nonzero(labels[1:] == labels[:-1]))
    return (outputs - 1) * subsampling + 1


class Labeller:
    """Gives a tokenizer's ids. Without one it gives code points, as the alphabet is yet to be read from the data."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, add_bos: bool, add_eos: bool) -> None:
        self.key = (None if tokenizer is None else tokenizer_digest(tokenizer), add_bos, add_eos)
        self.unknown = None if tokenizer is None else tokenizer.unk_token_id
        self._bulk = None if tokenizer is None else BulkTokenizer(tokenizer, use_tokie=False)
        self._opening = np.array([_marker(tokenizer, "bos", "cls", START)] if add_bos else [], np.int32)
        self._closing = np.array([_marker(tokenizer, "eos", "sep", END)] if add_eos else [], np.int32)

    def encode(self, texts: Sequence[str]) -> list[Labels]:
        """A text that gives no id gets no BOS or EOS either."""
        if self._bulk is None:
            encoded = [np.frombuffer(text.encode("utf-32-le", "replace"), "<i4") for text in texts]
        else:
            encoded = [ids.astype(np.int32) for ids in self._bulk.encode(texts)]
        return [np.concatenate([self._opening, ids, self._closing]) if len(ids) else ids for ids in encoded]


class CodePoints:
    """Turns a `Labeller`'s code points into the ids of a tokenizer of characters."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        marks = {START: tokenizer.bos_token_id, END: tokenizer.eos_token_id}
        symbols = (ids_of_characters(tokenizer) | marks).items()
        ids = {ord(symbol): number for symbol, number in symbols if number is not None}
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


def _marker(tokenizer: PreTrainedTokenizerBase | None, role: str, else_role: str, code_point: str) -> int:
    if tokenizer is None:
        return ord(code_point)
    for name in (role, else_role):
        if (found := getattr(tokenizer, f"{name}_token_id")) is not None:
            return int(found)
    raise UserError(f"add_{role} is on, but the tokenizer has no {role.upper()} token. Turn it off.")
