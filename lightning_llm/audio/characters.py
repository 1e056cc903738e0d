"""Tokenizers of single characters: `chars` for the Conformer, and transformers' own for its CTC models."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast, Wav2Vec2CTCTokenizer

from lightning_llm.audio.folding import Case
from lightning_llm.data.hashing import tokenizer_digest

START, END = "\x02", "\x03"
"""Among code points, ASCII's "start of text" and "end of text" stand for BOS and EOS. Folding removes both."""

_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_DELIMITER = {"word_delimiter_token": "|"}


def char_tokenizer(alphabet: Iterable[str]) -> PreTrainedTokenizerBase:
    """Padding is id 0. The characters follow the special tokens in the order of their code points."""
    symbols = [*_SPECIAL.values(), *sorted({" ", *alphabet} - {START, END})]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[], unk_token=_SPECIAL["unk_token"]))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **_SPECIAL)


def ctc_tokenizer(alphabet: Iterable[str], known: PreTrainedTokenizerBase | None = None) -> PreTrainedTokenizerBase:
    """The kind that transformers' `pipeline` decodes CTC with. The tokens of `known` keep their ids."""
    settings = _SPECIAL | _DELIMITER
    vocabulary = {symbol: number for number, symbol in enumerate(settings.values())}
    if known is not None:
        settings = {name: getattr(known, name) for name in (*settings, "do_lower_case")}
        vocabulary = known.get_vocab()
    new = sorted({*alphabet} - {" ", START, END} - vocabulary.keys())
    if known is not None and not new:
        return known
    vocabulary |= {symbol: number for number, symbol in enumerate(new, max(vocabulary.values()) + 1)}
    with TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(json.dumps(vocabulary))
        return Wav2Vec2CTCTokenizer(str(path), clean_up_tokenization_spaces=False, **settings)


def is_for_ctc(tokenizer: object) -> bool:
    return isinstance(tokenizer, Wav2Vec2CTCTokenizer)


def ids_of_characters(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    vocabulary = tokenizer.get_vocab()
    ids = {symbol: number for symbol, number in vocabulary.items() if len(symbol) == 1}
    delimiter = vocabulary.get(tokenizer.word_delimiter_token) if is_for_ctc(tokenizer) else None
    return ids if delimiter is None else ids | {" ": delimiter}


def characters_of(tokenizer: object) -> set[str]:
    """The alphabet of either kind. Empty for any other tokenizer, such as one of phonemes or of subwords."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return set()
    characters = set(ids_of_characters(tokenizer))
    if is_for_ctc(tokenizer):
        return characters if tokenizer.get_vocab().keys() <= {*characters, *tokenizer.all_special_tokens} else set()
    return characters if tokenizer_digest(char_tokenizer(characters)) == tokenizer_digest(tokenizer) else set()


def only_case(tokenizer: PreTrainedTokenizerBase | None) -> Case | None:
    """If a pretrained CTC model writes in one case alone, as wav2vec2 does in capitals."""
    letters = "".join(characters_of(tokenizer)) if is_for_ctc(tokenizer) else ""
    return "upper" if letters.isupper() else "lower" if letters.islower() else None
