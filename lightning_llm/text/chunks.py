"""Text as chunks for a masked language model: lines joined with a space, cut to length, and framed."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.encoding import Columns, Dropped, Example, Outcome
from lightning_llm.data.hashing import Ints, digest, tokenizer_digest
from lightning_llm.data.planning.packing import Concatenation
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.text.documents import frame_of
from lightning_llm.text.fields import find_text, text_fields
from lightning_llm.text.masking import Masking
from lightning_llm.text.tokenization.bulk import BulkTokenizer
from lightning_llm.text.tokenization.normalizer import normalize
from lightning_llm.text.tokenization.pieces import Piece, joined

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A word is a run of letters and digits. Each Han character is one, as in BERT, and so is each mark.
_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Accents, and the vowel signs of Arabic and the Indic scripts, are no letters to `re`.
_COMBINING = "".join(each for each in map(chr, range(0x300, 0x3100)) if unicodedata.category(each).startswith("M"))
_WORD = re.compile(f"(?:[^\\W_{_HAN}][{_COMBINING}]*)+|\\S")


class ChunkEncoder:
    """Prepares whole documents, so that a copy shows wherever it lies, and joins those that a run keeps."""

    separator = None

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        masking: Masking,
        max_length: int,
        *,
        normalize: bool,
        use_tokie: bool,
    ) -> None:
        self._type = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.uint32
        self._frame = [np.array(ids, self._type) for ids in frame_of(tokenizer)]
        self.room = max_length - sum(map(len, self._frame))
        if self.room < 1:
            raise UserError(f"max_length is {max_length}, which leaves no room between the special tokens. Raise it.")
        if masking.whole_words and not tokenizer.is_fast:
            raise UserError("whole_word_mask needs a fast tokenizer, which tells where each token lies in the text.")
        self.masking, self._normalize, self._joint = masking, normalize, " "
        self._bulk = BulkTokenizer(tokenizer, use_tokie)
        self.key = digest("documents to join", tokenizer_digest(tokenizer), normalize, masking.whole_words)

    def fields(self, source: Source) -> tuple[str, ...]:
        return text_fields(source)

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        """For records whose place in their shard is unknown, so that each may follow another."""
        outcomes = dict(self.encode_shard([values], source, self._joint))
        return [outcomes[number] for number in range(len(values))]

    def encode_shard(
        self, batches: Iterable[Sequence[Any]], source: Source, space: str = ""
    ) -> Iterator[tuple[int, Outcome]]:
        """Each document but the first begins with the space that joins it to the one before."""
        count = 0
        for batch in batches:
            texts: dict[int, str] = {}
            for number, value in enumerate(batch, count):
                if isinstance(text := self._text(value, source), str):
                    texts[number], space = space + text, self._joint
                else:
                    yield number, text
            count += len(batch)
            for (number, text), tokens in zip(texts.items(), self._encode(list(texts.values())), strict=True):
                yield number, self._document(text.removeprefix(" "), tokens)

    def join(self, shard: PreparedShard, rows: Ints, skipped: Ints) -> "Chunks":
        return Chunks(shard, rows, skipped, self.room, self._frame, self.masking, self._joint)

    def apart(self) -> "ChunkEncoder":
        encoder = copy(self)
        encoder._joint, encoder.key = "", digest("apart", self.key)
        return encoder

    def _text(self, value: Any, source: Source) -> Any:
        if not isinstance(text := find_text(value, source), str):
            return text
        text = normalize(text) if self._normalize else " ".join(filter(None, map(str.strip, text.split("\n"))))
        return text or Dropped("empty")

    def _document(self, text: str, tokens: NDArray[Any]) -> Outcome:
        if len(tokens) == 0:
            return Dropped("empty")
        identity = np.frombuffer(xxhash.xxh3_128_digest(text.encode(errors="surrogatepass")), np.uint8)
        words = {"word_starts": tokens[:, 1].astype(np.uint8)} if self.masking.whole_words else {}
        return Example({"input_ids": tokens[:, 0], **words, "identity": identity}, len(tokens), 0)

    def _encode(self, texts: list[str]) -> list[NDArray[Any]]:
        if not self.masking.whole_words:
            return [ids.astype(self._type)[:, None] for ids in self._bulk.encode(texts)]
        return [joined(list(map(self._with_words, pieces))) for pieces in self._bulk.with_offsets(texts)]

    def _with_words(self, piece: Piece) -> NDArray[Any]:
        starts = _word_starts(piece.text, piece.encoding.offsets)[piece.overlap :]
        return np.stack([piece.ids(), starts], axis=1).astype(self._type)


class Chunks:
    """Documents end to end, cut every `room` tokens and framed. No token is copied ahead.

    Only the last is short. Without a `joint` between documents, each begins a chunk of its own.
    """

    def __init__(
        self,
        shard: PreparedShard,
        rows: Ints,
        skipped: Ints,
        room: int,
        frame: Sequence[NDArray[Any]],
        masking: Masking,
        joint: str,
    ) -> None:
        self._shard, self._rows, self._skipped, self._frame = shard, rows, skipped, frame
        offsets = np.concatenate([[0], np.cumsum(shard.lengths[rows] - skipped)])
        stretches = [(0, offsets[-1])] if joint else pairwise(offsets)
        starts = np.concatenate([offsets[:0], *(np.arange(start, stop, room) for start, stop in stretches)])
        stops = np.append(starts, offsets[-1])[1:]
        self._line = Concatenation(np.arange(len(rows)), offsets, starts, stops)
        self.lengths: Ints = stops - starts + sum(map(len, frame))
        special = np.bincount(starts.searchsorted(self._special_places(masking), "right") - 1, minlength=len(starts))
        self.targets: Ints = masking.counts(stops - starts - special)

    def columns(self, row: int) -> Columns:
        opening, closing = self._frame
        pieces = [self._piece(*span) for span in self._line.spans(row)]
        columns = {"input_ids": np.concatenate([opening, *(piece["input_ids"] for piece in pieces), closing])}
        for name in (name for name in pieces[0] if name != "input_ids"):
            columns[name] = np.pad(np.concatenate([piece[name] for piece in pieces]), (len(opening), len(closing)))
        return columns

    def origins(self, row: int) -> list[tuple[str, int]]:
        return [self._shard.origin(int(self._rows[span.record])) for span in self._line.spans(row)]

    def digest(self) -> str:
        parts = self._shard.hashes.high[self._rows], self._line.offsets, self._line.stops
        return xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for part in parts))

    def _piece(self, document: int, start: int, stop: int) -> Columns:
        columns, skipped = self._shard.columns(int(self._rows[document])), int(self._skipped[document])
        shape, part = columns["input_ids"].shape, slice(skipped + start, skipped + stop)
        return {name: np.broadcast_to(values, shape)[part] for name, values in columns.items() if name != "identity"}

    def _special_places(self, masking: Masking) -> Ints:
        """Where special tokens lie among the joined documents. They are few: mostly the unknown token."""
        if len(self._rows) == 0:
            return self._rows
        starts, ids = self._shard.flat("input_ids")
        places = np.flatnonzero(~masking.is_ordinary[ids])
        firsts = starts[self._rows] + self._skipped
        documents = firsts.searchsorted(places, side="right") - 1
        on_line = self._line.offsets[documents] + places - firsts[documents]
        return np.asarray(on_line[(documents >= 0) & (on_line < self._line.offsets[documents + 1])])


def _word_starts(text: str, offsets: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Whether each token begins a word. White space belongs to the word after it."""
    ends = np.array([word.end() for word in _WORD.finditer(text)])
    spans = np.array(offsets, np.int64).reshape(-1, 2)
    first = ends.searchsorted(spans[:, 0], side="right")
    last = ends.searchsorted(np.maximum(spans[:, 1] - 1, spans[:, 0]), side="right")
    return first > np.concatenate([[-1], last])[:-1]
