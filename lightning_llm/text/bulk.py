"""Tokenising a corpus quickly, with the ids that transformers gives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = NDArray[np.integer[Any]]


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


class BulkTokenizer:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", use_tokie: bool = True, parse_special_tokens: bool = False
    ) -> None:
        self._spec = tokenizer.backend_tokenizer.to_str()
        self._parse_special_tokens = parse_special_tokens

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        backend = Tokenizer.from_str(self._spec)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = not self._parse_special_tokens
        return [np.array(backend.encode(text, add_special_tokens=False).ids, np.uint32) for text in texts]
