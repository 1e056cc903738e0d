"""Pretraining records as documents: token ids that end in EOS."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.encoding import Dropped, Example, Fatal, Outcome
from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.text.fields import find_text, folded, text_fields
from lightning_llm.text.tokenization.bulk import BulkTokenizer
from lightning_llm.text.tokenization.normalizer import normalize_lines

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DocumentEncoder:
    """Text gets the tokenizer's own BOS, if it adds one, and an EOS. Ids are taken as they are."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", use_tokie: bool, normalize: bool = False) -> None:
        # Imported here so that the process that prepares the next window starts without transformers.
        from lightning_llm.text.tokenization.tokenizer import tokenizer_digest

        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if end is None:
            raise UserError("The tokenizer has no EOS token to end documents with. Set its eos_token.")
        self.separator = int(end)
        self.key = digest("documents", tokenizer_digest(tokenizer), normalize)
        self._normalize = normalize
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._type = np.uint16 if self._vocabulary <= 2**16 else np.uint32
        self._bulk = BulkTokenizer(tokenizer, use_tokie)
        self._opening = np.array(frame_of(tokenizer)[0], self._type)
        self._closing = np.array([self.separator], self._type)

    def fields(self, source: Source) -> tuple[str, ...]:
        return (*text_fields(source), "input_ids")

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        contents = [_ids_in(value) if _holds_ids(value, source) else find_text(value, source) for value in values]
        texts = [content for content in contents if isinstance(content, str)]
        tokenised = iter(self._bulk.encode(list(map(normalize_lines, texts)) if self._normalize else texts))
        outcomes: list[Outcome] = []
        for content in contents:
            if isinstance(content, str):
                outcomes.append(self._from_text(next(tokenised)))
            else:
                outcomes.append(self._from_ids(content) if isinstance(content, np.ndarray) else content)
        return outcomes

    def _from_text(self, ids: NDArray[Any]) -> Outcome:
        if len(ids) == 0:
            return Dropped("empty")
        return _document(np.concatenate((self._opening, ids, self._closing), dtype=self._type, casting="unsafe"))

    def _from_ids(self, ids: NDArray[Any]) -> Outcome:
        if len(ids) == 0 or (len(ids) == 1 and ids[0] == self.separator):
            return Dropped("empty")
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < self._vocabulary:
                return Fatal(
                    f"id {extreme} is outside the tokenizer's vocabulary of {self._vocabulary:,}. "
                    "Set tokenizer to the one that made this file."
                )
        return _document(ids.astype(self._type))


def frame_of(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = framed.index(bare[0]) if bare else 0
    return framed[:start], framed[start + len(bare) :]


def _document(ids: NDArray[Any]) -> Example:
    return Example({"input_ids": ids}, len(ids), len(ids) - 1)


def _holds_ids(value: Any, source: Source) -> bool:
    if isinstance(value, dict):
        if "text" in value and source.text_field is None:
            return False
        fields = folded(value)
        return "input_ids" in fields and not any(field in fields for field in text_fields(source))
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def _ids_in(value: Any) -> NDArray[Any] | Malformed:
    ids = folded(value)["input_ids"] if isinstance(value, dict) else value
    if isinstance(ids, np.ndarray):
        return ids
    if isinstance(ids, list) and all(type(item) is int and abs(item) < 2**63 for item in ids):
        return np.array(ids, dtype=np.int64)
    return Malformed("not a list of ids")
