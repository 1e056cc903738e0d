"""Text as chunks for a masked language model: lines joined with a space, cut to length, and framed."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lightning_llm.engine.encoding import Dropped, Example, Outcome
from lightning_llm.engine.hashing import digest
from lightning_llm.engine.sources import Source
from lightning_llm.errors import UserError
from lightning_llm.text.bulk import BulkTokenizer, without_controls
from lightning_llm.text.documents import frame_of
from lightning_llm.text.fields import find_text, text_fields
from lightning_llm.text.masking import Masking
from lightning_llm.text.normalizer import normalize
from lightning_llm.text.pieces import Piece, joined, tokenise

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A word is a run of letters and digits. Each Han character is one, as in BERT, and so is each mark.
_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Accents, and the vowel signs of Arabic and the Indic scripts, are no letters to `re`.
_COMBINING = "".join(each for each in map(chr, range(0x300, 0x3100)) if unicodedata.category(each).startswith("M"))
_WORD = re.compile(f"(?:[^\\W_{_HAN}][{_COMBINING}]*)+|\\S")


class ChunkEncoder:
    """Joins all the text of a shard, so only its last chunk is short. No token is lost between chunks."""

    separator = None

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        masking: Masking,
        max_length: int,
        *,
        normalize: bool,
        dedup: bool,
        use_tokie: bool,
    ) -> None:
        # Imported here so that the process that prepares the next window starts without transformers.
        from lightning_llm.text.tokenizer import tokenizer_digest

        self._type = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.uint32
        self._opening, self._closing = (np.array(ids, self._type) for ids in frame_of(tokenizer))
        self._room = max_length - len(self._opening) - len(self._closing)
        if self._room < 1:
            raise UserError(f"max_length is {max_length}, which leaves no room between the special tokens. Raise it.")
        if masking.whole_words and not tokenizer.is_fast:
            raise UserError("whole_word_mask needs a fast tokenizer, which tells where each token lies in the text.")
        self._masking, self._normalize, self._dedup = masking, normalize, dedup
        self._bulk = BulkTokenizer(tokenizer, use_tokie)
        self._spec = without_controls(tokenizer.backend_tokenizer.to_str()) if masking.whole_words else ""
        settings = max_length, normalize, dedup, masking.probability, masking.whole_words
        self.key = digest("chunks", tokenizer_digest(tokenizer), settings)

    def fields(self, source: Source) -> tuple[str, ...]:
        return text_fields(source)

    def join(self, batches: Iterable[Sequence[Any]], source: Source) -> Iterator[tuple[int, Outcome]]:
        line = _Line()
        for number, text in self._tokenised(batches, source):
            if isinstance(text, np.ndarray):
                line.add(number, text)
                while len(line) >= self._room:
                    yield self._chunk(*line.take(self._room))
            else:
                yield number, text
        if len(line):
            yield self._chunk(*line.take(len(line)))

    def _tokenised(self, batches: Iterable[Sequence[Any]], source: Source) -> Iterator[tuple[int, Any]]:
        """By the record's number: its tokens as rows of id and word start, or why it has none."""
        seen: set[bytes] = set()
        count, space = 0, ""
        for batch in batches:
            texts: dict[int, str] = {}
            for number, value in enumerate(batch, count):
                if isinstance(text := self._text(value, source, seen), str):
                    texts[number], space = space + text, " "
                else:
                    yield number, text
            count += len(batch)
            yield from zip(texts, self._encode(list(texts.values())), strict=True)

    def _text(self, value: Any, source: Source, seen: set[bytes]) -> Any:
        if not isinstance(text := find_text(value, source), str):
            return text
        text = normalize(text) if self._normalize else " ".join(filter(None, map(str.strip, text.split("\n"))))
        if not text:
            return Dropped("empty")
        # Copies would fall into chunks at other places, where the engine could no longer tell them.
        if self._dedup:
            if (content := xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))) in seen:
                return Dropped("duplicate")
            seen.add(content)
        return text

    def _encode(self, texts: list[str]) -> list[NDArray[Any]]:
        if not self._spec:
            return [ids.astype(self._type)[:, None] for ids in self._bulk.encode(texts)]
        backend = Tokenizer.from_str(self._spec)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        return [joined(list(map(self._with_words, pieces))) for pieces in tokenise(backend, texts, offsets=True)]

    def _with_words(self, piece: Piece) -> NDArray[Any]:
        starts = _word_starts(piece.text, piece.encoding.offsets)[piece.overlap :]
        return np.stack([piece.ids(), starts], axis=1).astype(self._type)

    def _chunk(self, number: int, tokens: NDArray[Any]) -> tuple[int, Outcome]:
        ids = np.concatenate([self._opening, tokens[:, 0], self._closing])
        if not (targets := self._masking.count(ids)):
            return number, Dropped("no token to mask")
        columns = {"input_ids": ids}
        if self._masking.whole_words:
            columns["word_starts"] = np.pad(tokens[:, 1], (len(self._opening), len(self._closing))).astype(np.uint8)
            columns["identity"] = np.frombuffer(xxhash.xxh3_128_digest(ids.data), np.uint8)
        return number, Example(columns, len(ids), targets)


class _Line:
    """Tokens that wait for a chunk, with the number of the record that each stretch came from."""

    def __init__(self) -> None:
        self._stretches: deque[tuple[int, NDArray[Any]]] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, number: int, tokens: NDArray[Any]) -> None:
        self._stretches.append((number, tokens))
        self._length += len(tokens)

    def take(self, count: int) -> tuple[int, NDArray[Any]]:
        first, parts = self._stretches[0][0], []
        self._length -= count
        while count:
            number, tokens = self._stretches.popleft()
            if len(tokens) > count:
                self._stretches.appendleft((number, tokens[count:]))
            parts.append(tokens[:count])
            count -= len(parts[-1])
        return first, np.concatenate(parts)


def _word_starts(text: str, offsets: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Whether each token begins a word. White space belongs to the word after it."""
    ends = np.array([word.end() for word in _WORD.finditer(text)])
    spans = np.array(offsets, np.int64).reshape(-1, 2)
    first = ends.searchsorted(spans[:, 0], side="right")
    last = ends.searchsorted(np.maximum(spans[:, 1] - 1, spans[:, 0]), side="right")
    return first > np.concatenate([[-1], last])[:-1]
