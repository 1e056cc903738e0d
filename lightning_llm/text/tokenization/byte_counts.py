"""How many bytes of text each token stands for, which makes a loss comparable between tokenizers."""

import re

import numpy as np
import orjson
from transformers import PreTrainedTokenizerBase

from lightning_llm.data.hashing import Ints

_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def bytes_of_tokens(tokenizer: PreTrainedTokenizerBase) -> Ints:
    """By id. A special token stands for none. A token may be a part of a character, which could not be decoded."""
    vocabulary = tokenizer.get_vocab()
    counts = np.zeros(max(vocabulary.values()) + 1, np.int64)
    if _is_byte_level(tokenizer):
        counts[list(vocabulary.values())] = list(map(len, vocabulary))
    else:
        # After another token, since the first of a text loses the space before it.
        first = tokenizer.encode("a", add_special_tokens=False)
        pairs = [first, *([*first, number] for number in vocabulary.values())]
        alone, *sizes = (
            len(text.encode()) for text in tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        )
        own = (1 if _ONE_BYTE.fullmatch(token) else size - alone for token, size in zip(vocabulary, sizes, strict=True))
        counts[list(vocabulary.values())] = list(own)
    for number, token in tokenizer.added_tokens_decoder.items():
        counts[number] = 0 if token.special else len(token.content.encode())
    return counts


def _is_byte_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Each character of such a token is one byte."""
    if not tokenizer.is_fast:
        return hasattr(tokenizer, "byte_decoder")
    return b'"ByteLevel"' in orjson.dumps(orjson.loads(tokenizer.backend_tokenizer.to_str())["decoder"])
