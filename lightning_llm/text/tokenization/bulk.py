"""Tokenising a corpus quickly, with the ids that transformers gives.

tokie is many times as fast as `tokenizers`, and equal to it on most text for some types of tokenizer. So it gets
only those types, and only the pieces of a text on which it is known to agree, and a sample of its work is checked.

Background processes import this module, so it imports neither torch nor transformers.
"""

import contextlib
import functools
import itertools
import logging
import re
import tempfile
import threading
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import tokie
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lightning_llm.data.hashing import parse_large
from lightning_llm.text.tokenization.pieces import Piece, cut_at_words, joined, tokenise

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Ids = NDArray[np.integer[Any]]

# Unicode keeps U+FDD0 to U+FDEF for a program's internal use.
RENAMED = "\ufdd1"
_AUDITED_SHARE = 0.005
# tokie cuts a text of this many bytes for its threads, at places that change the ids.
_TOKIE_BYTES = 10_000
# The characters in a piece for tokie. At three bytes each, it has room to run on to the end of a word.
_TOKIE_PIECE = 2_500
_BUILDING = threading.Lock()
_EMOJI = range(0x1F300, 0x1F650), range(0x1F680, 0x1F6C6), range(0x1F90C, 0x1FA00)


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


class BulkTokenizer:
    """Encodes many texts at once. A special token's string is ordinary text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", use_tokie: bool = True) -> None:
        self._slow = None if tokenizer.is_fast else tokenizer
        self._spec: str = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else ""
        self._use_tokie = use_tokie

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of each text, with nothing added, cut or padded. The arrays may be views of one buffer."""
        if self._slow is not None:
            options: dict[str, Any] = {"split_special_tokens": True, "verbose": False}
            return [np.array(self._slow.encode(text, add_special_tokens=False, **options), np.uint32) for text in texts]
        with _BUILDING:
            (backends := _backends(self._spec)).build(self._use_tokie)
        is_ordinary = [not backends.has_added_token(text) for text in texts]
        ordinary = iter(self._encode_ordinary(backends, list(itertools.compress(texts, is_ordinary))))
        others = iter(backends.by_reference([text for text, flag in zip(texts, is_ordinary, strict=True) if not flag]))
        return [next(ordinary if flag else others) for flag in is_ordinary]

    def decode(self, ids: NDArray[Any]) -> str:
        """The text of ids from a file, without special tokens. What is no id is left for the encoder to refuse."""
        known = ids[(ids >= 0) & (ids < 2**32)].tolist() if ids.ndim == 1 and ids.dtype.kind in "iu" else []
        if self._slow is not None:
            return str(self._slow.decode([each for each in known if each < len(self._slow)], skip_special_tokens=True))
        return str(_backends(self._spec).reference.decode(known))

    def with_offsets(self, texts: Sequence[str]) -> Iterator[Iterator[Piece]]:
        """The pieces of each text, which also tell where each token lies. The tokenizer must be a fast one."""
        return tokenise(_backends(self._spec).reference, texts, offsets=True)

    def _encode_ordinary(self, backends: "_Backends", texts: list[str]) -> list[Ids]:
        if backends.byte_ids is not None:
            return [backends.byte_ids[np.frombuffer(text.encode(), np.uint8)] for text in texts]
        if self._use_tokie and backends.suits_tokie:
            try:
                return backends.by_tokie(texts)
            except (_Disagreement, tokie.TokieError) as error:
                logger.warning("Tokenising with tokenizers from here on, which is slower. tokie: %s", error)
                self._use_tokie = False
        return backends.by_reference(texts)


class _Disagreement(Exception):
    """tokie fails its audit."""


class _Backends:
    """The ways to run one fast tokenizer, each built on first use."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        parts = parse_large(spec)
        added = [token for token in parts["added_tokens"] if not token["special"]]
        self._added = re.compile("|".join(re.escape(token["content"]) for token in added)) if added else None
        # A token that is matched after normalising cannot be found in the raw text.
        hidden = parts["normalizer"] is not None and any(token["normalized"] for token in added)
        self.suits_tokie = not hidden and (_is_like_gpt2(parts) or _is_like_bert(parts))
        self.byte_ids = _byte_ids(parts)
        bare: dict[str, Any] = {"added_tokens": [], "truncation": None, "padding": None}
        self._for_tokie = orjson.dumps(parts | bare) if self.suits_tokie else b""

    def build(self, with_tokie: bool) -> None:
        """Ahead of their use, at which several threads would each build their own."""
        if self.byte_ids is None:
            _ = self.reference
            with contextlib.suppress(tokie.TokieError):
                _ = with_tokie and self.suits_tokie and self._tokie

    def has_added_token(self, text: str) -> bool:
        return self._added is not None and self._added.search(text) is not None

    def by_tokie(self, texts: list[str]) -> list[Ids]:
        cut = [list(cut_at_words(text, _TOKIE_PIECE)) for text in texts]
        pieces = list(itertools.chain.from_iterable(cut))
        is_safe = ~np.isnan(oddness := _oddness(pieces))
        safe = list(itertools.compress(pieces, is_safe.tolist()))
        flat, lengths = self._tokie.encode_batch_flat(safe, add_special_tokens=False)
        bounds = [0, *lengths.cumsum().tolist()]
        self._audit(safe, flat, bounds, oddness[is_safe])
        exact = iter(self.by_reference(list(itertools.compress(pieces, (~is_safe).tolist()))))
        safe_before, encoded = [0, *is_safe.cumsum().tolist()], []
        for first, stop in itertools.pairwise(itertools.accumulate(map(len, cut), initial=0)):
            if safe_before[stop] - safe_before[first] == stop - first:
                encoded.append(flat[bounds[safe_before[first]] : bounds[safe_before[stop]]])
            else:
                spans = itertools.pairwise(safe_before[first : stop + 1])
                encoded.append(joined([flat[bounds[a] : bounds[b]] if b > a else next(exact) for a, b in spans]))
        return encoded

    def by_reference(self, texts: list[str]) -> list[Ids]:
        return (
            [joined([piece.ids() for piece in pieces]) for pieces in tokenise(self.reference, texts)] if texts else []
        )

    def _audit(self, pieces: list[str], ids: Ids, bounds: list[int], oddness: NDArray[np.float64]) -> None:
        """Check the oddest pieces, and as many again at even distances."""
        size = 1 + int(len(pieces) * _AUDITED_SHARE / 2)
        oddest = np.argsort(oddness, kind="stable")[-size:].tolist()
        sample = sorted({*oddest, *range(0, len(pieces), 1 + len(pieces) // size)})
        for index, expected in zip(sample, self.by_reference([pieces[index] for index in sample]), strict=True):
            if not np.array_equal(ids[bounds[index] : bounds[index + 1]], expected):
                raise _Disagreement(f"other ids for the text that begins {pieces[index][:40]!r}")

    @functools.cached_property
    def reference(self) -> Any:
        """`tokenizers` itself, with which the faster ways must agree."""
        reference = Tokenizer.from_str(_without_controls(self._spec))
        reference.no_padding()
        reference.no_truncation()
        reference.encode_special_tokens = True
        return reference

    @functools.cached_property
    def _tokie(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_bytes(self._for_tokie)
            return tokie.Tokenizer.from_json(str(path))


# Kept outside the BulkTokenizer, so that it pickles, and a worker that gets a copy with every job builds them once.
_backends = functools.lru_cache(maxsize=4)(_Backends)


def rename_tokens(parts: dict[str, Any], names: Collection[str]) -> None:
    """Put `RENAMED` before these added tokens in a tokenizer's JSON, so that their usual strings are only text.

    Unigram, as in XLM-R and T5, also has them among its pieces, and would still find them there.
    """
    for token in parts["added_tokens"]:
        token["content"] = RENAMED * (token["content"] in names) + token["content"]
    if parts["model"]["type"] == "Unigram":
        pieces = parts["model"]["vocab"]
        parts["model"]["vocab"] = [(RENAMED * (piece in names) + piece, score) for piece, score in pieces]


def _without_controls(spec: str) -> str:
    """A tokenizer's JSON in which `encode_special_tokens` leaves no way to spell a special token."""
    # A vocabulary is slow to parse.
    if '"Unigram"' not in spec or (parts := orjson.loads(spec))["model"]["type"] != "Unigram":
        return spec
    special = {token["content"] for token in parts["added_tokens"] if token["special"]}
    rename_tokens(parts, special)
    return orjson.dumps(parts).decode()


def _is_like_gpt2(parts: dict[str, Any]) -> bool:
    """Byte-level BPE on GPT-2's words, with or without SmolLM2's single digits."""
    model, splitter = parts["model"], parts["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    if steps[:-1] not in ([], [{"type": "Digits", "individual_digits": True}]) or not steps:
        return False
    return _is_plain_byte_bpe(parts, steps[-1]) and steps[-1]["use_regex"] and not model["ignore_merges"]


def _is_like_bert(parts: dict[str, Any]) -> bool:
    model, normalizer = parts["model"], parts["normalizer"] or {}
    return (
        (model["type"], model.get("continuing_subword_prefix")) == ("WordPiece", "##")
        and model["max_input_chars_per_word"] == 100
        and parts["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and normalizer.get("type") == "BertNormalizer"
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and normalizer["strip_accents"] is None
    )


def _is_plain_byte_bpe(parts: dict[str, Any], splitter: dict[str, Any]) -> bool:
    model = parts["model"]
    return (
        model["type"] == "BPE"
        and not any(model[extra] for extra in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        and parts["normalizer"] is None
        and splitter.get("type") == "ByteLevel"
        and not splitter["add_prefix_space"]
    )


def _byte_ids(parts: dict[str, Any]) -> Ids | None:
    """The id of each byte, if that is all there is to the tokenizer."""
    model = parts["model"]
    if not _is_plain_byte_bpe(parts, parts["pre_tokenizer"] or {}) or model["merges"] or model["ignore_merges"]:
        return None
    ids = [model["vocab"].get(symbol) for symbol in byte_alphabet()]
    return None if None in ids else np.array(ids, np.min_scalar_type(max(*ids, 256)))


def _oddness(pieces: Sequence[str]) -> NDArray[np.float64]:
    """The share of each piece's bytes that ASCII would not need, or NaN where tokie is not to be trusted with it."""
    lengths, (places, rare, following) = np.fromiter(map(len, pieces), np.int64, len(pieces)), _rare("".join(pieces))
    table = _extra_bytes()
    for code in np.unique(rare[table.take(rare) < 0]).tolist():
        table[code] = len(chr(code).encode()) - 1 if chr(code) in "\t\r\n" or _is_agreed(chr(code)) else _TOKIE_BYTES
    # After a tab, tokie misses a contraction such as 's.
    extra = np.where((rare == ord("\t")) & (following == ord("'")), _TOKIE_BYTES, table.take(rare))
    extra = np.diff(np.append(0, extra.cumsum())[places.searchsorted(np.append(0, lengths.cumsum()))])
    return np.where(lengths + extra < _TOKIE_BYTES, extra / np.maximum(lengths + extra, 1), np.nan)


def _rare(text: str) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]:
    """Where the characters outside printable ASCII are, their code points, and the UTF-16 unit after each."""
    # Of the encodings, UTF-16 is the quickest to make and to search.
    units = np.frombuffer(text.encode("utf-16"), np.uint16)[1:]
    places = np.flatnonzero(units - np.uint16(32) > 94)
    rare, following = units[places].astype(np.int32), units.take(places + 1, mode="clip").astype(np.int32)
    if len(units) == len(text):
        return places, rare, following
    is_second = rare >> 10 == 0xDC00 >> 10
    rare = np.where(rare >> 10 == 0xD800 >> 10, 0x10000 + ((rare & 0x3FF) << 10 | following & 0x3FF), rare)
    return (places - is_second.cumsum())[~is_second], rare[~is_second], following[~is_second]


@functools.cache
def _extra_bytes() -> NDArray[np.int16]:
    """For each character that was met, its bytes beyond the first, or more than a piece may have. Else -1."""
    return np.full(0x110000, -1, np.int16)


def _is_agreed(character: str) -> bool:
    """The libraries class control characters, letter-like symbols and Unicode's later additions differently."""
    if not "\xa0" <= character <= "\uffff":
        return any(ord(character) in block for block in _EMOJI)
    category = unicodedata.ucd_3_2_0.category(character)
    is_unchanged = category == unicodedata.category(character)
    return is_unchanged and category not in ("Cn", "Co", "Cs", "Nl") and not "Ⓐ" <= character <= "ⓩ"
