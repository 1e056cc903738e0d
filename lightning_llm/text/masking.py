"""Choosing the tokens that a masked language model must predict, and hiding them."""

from typing import TYPE_CHECKING

import numpy as np

from lightning_llm.data.encoding import Columns
from lightning_llm.data.hashing import Ints, derive_seed, permutation, scramble
from lightning_llm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Masking:
    """Chooses a fixed share of a chunk's ordinary tokens, so that the plan knows a step's number of targets."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", probability: float, whole_words: bool) -> None:
        if tokenizer.mask_token_id is None:
            name = tokenizer.name_or_path or "bytes"
            raise UserError(f'tokenizer "{name}" has no mask token. Choose one that has, or set mask_token to add one.')
        self.probability, self.whole_words = probability, whole_words
        self._mask = int(tokenizer.mask_token_id)
        ids = list(tokenizer.get_vocab().values())
        flagged = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        self.is_ordinary = np.zeros(max(ids) + 1, dtype=bool)
        self.is_ordinary[ids] = True
        self.is_ordinary[[*tokenizer.all_special_ids, *flagged]] = False
        self._ordinary = np.flatnonzero(self.is_ordinary)

    def counts(self, ordinary: Ints) -> Ints:
        """The targets of chunks with so many ordinary tokens: at least one, if there is any."""
        return np.asarray(np.rint(self.probability * ordinary).clip(1, ordinary), np.int64)

    def apply(self, chunk: Columns, seed: int) -> tuple[Ints, Ints]:
        """The chunk as the model sees it, and the places that it must predict.

        Of those, 80% become the mask token, 10% a random ordinary token, and 10% stay.
        """
        ids = chunk["input_ids"].astype(np.int64)
        places = np.flatnonzero(self.is_ordinary[ids])
        count = int(self.counts(np.array(len(places))))
        if self.whole_words:
            chosen = _whole_words(places, np.cumsum(chunk["word_starts"], dtype=np.int64)[places], count, seed)
        else:
            chosen = places[permutation(len(places), seed, "places")[:count]]
        draws = scramble(chosen.astype(np.uint64), derive_seed(seed, "replacements"))
        tenth, other = draws % np.uint64(10), self._ordinary[(draws >> np.uint64(32)) % np.uint64(len(self._ordinary))]
        ids[chosen] = np.select([tenth < 8, tenth == 8], [self._mask, other], ids[chosen])
        return ids, chosen


def _whole_words(places: Ints, words: Ints, count: int, seed: int) -> Ints:
    """Words in a random order, each if it still fits into `count`. If none does, the first is taken all the same."""
    numbers, sizes = np.unique(words, return_counts=True)
    order = permutation(len(numbers), seed, "words")
    taken = []
    for number, size in zip(numbers[order].tolist(), sizes[order].tolist(), strict=True):
        if size <= count:
            taken.append(number)
            count -= size
    return places[np.isin(words, taken or numbers[order[:1]])]
