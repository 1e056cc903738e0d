"""Pretraining records as documents: token ids that end in EOS."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import digest, tokenizer_digest
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.text.fields import as_ids, find_text, folded, foreign_id, starts_as_ids, text_fields
from lightning_llm.text.tokenization.bulk import BulkTokenizer
from lightning_llm.text.tokenization.normalizer import normalize_lines

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DocumentEncoder:
    """Text gets the tokenizer's own BOS, if it adds one, and an EOS. Ids are taken as they are."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", use_tokie: bool, normalize: bool = False) -> None:
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if end is None:
            raise UserError("The tokenizer has no EOS token to end documents with. Set its eos_token.")
        self.separator = int(end)
        self.key = digest("documents", tokenizer_digest(tokenizer), normalize)
        self._normalize = normalize
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._type = np.uint16 if self._vocabulary <= 2**16 else np.uint32
        self._bulk = BulkTokenizer(tokenizer, use_tokie)
        self.is_thread_safe = bool(tokenizer.is_fast)
        self._opening = np.array(frame_of(tokenizer)[0], self._type)
        self._closing = np.array([self.separator], self._type)

    def fields(self, source: Source) -> tuple[str, ...]:
        return (*text_fields(source), "input_ids")

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        contents = [_content(value, source) for value in values]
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
        return foreign_id(ids, self._vocabulary) or _document(ids.astype(self._type))


def frame_of(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = framed.index(bare[0]) if bare else 0
    return framed[:start], framed[start + len(bare) :]


def _document(ids: NDArray[Any]) -> Example:
    return Example({"input_ids": ids}, len(ids), len(ids) - 1)


def _content(value: Any, source: Source) -> str | NDArray[Any] | Dropped | Malformed:
    """A record's text if it has a field for that, else its ids."""
    if isinstance(value, dict) and ("text" not in value or source.text_field is not None):
        fields = folded(value)
        if "input_ids" in fields and fields.keys().isdisjoint(text_fields(source)):
            return as_ids(fields["input_ids"])
    return as_ids(value) if starts_as_ids(value) else find_text(value, source)
