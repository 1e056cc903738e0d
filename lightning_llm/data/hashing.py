"""Digests, seeds and shuffles that are the same on every machine and in every version of NumPy."""

import gc
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ints = NDArray[np.int64]


def digest(*parts: object) -> str:
    """Names a combination of plain values and dataclasses."""
    try:
        content = orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        # orjson refuses the surrogates in which Python keeps the bytes of a file name that is not in UTF-8.
        content = json.dumps(parts, sort_keys=True, default=asdict).encode()
    return xxhash.xxh3_128_hexdigest(content)


def parse_large(text: str) -> Any:
    """JSON such as a tokenizer's, whose many small lists would set off a collection of all that torch has imported."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return orjson.loads(text)
    finally:
        if was_on:
            gc.enable()


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    """A hash of all that decides ids. The name, the chat template, truncation and padding have no part in it."""
    content: dict[str, Any] = {
        "roles": {role: getattr(tokenizer, f"{role}_id") for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES},
        # A post-processor has several spellings, which loading exchanges, so its effect stands for it.
        "frame": [tokenizer.encode("a"), tokenizer.encode("a", "b")],
    }
    if tokenizer.is_fast:
        spec = parse_large(tokenizer.backend_tokenizer.to_str())
        content |= {part: spec[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")}
    else:
        content |= {
            "class": type(tokenizer).__name__,
            "vocabulary": tokenizer.get_vocab(),
            "merges": list(getattr(tokenizer, "bpe_ranks", ())),
            "probe": tokenizer.encode(" Déjà VU,  it's 2048\t年\n", add_special_tokens=False),
        }
    return xxhash.xxh3_128_hexdigest(orjson.dumps(content, option=orjson.OPT_SORT_KEYS))


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one purpose, such as `derive_seed(seed, "records", epoch, window)`."""
    return int(digest(*parts)[:16], 16) >> 1


def scramble(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64's output function. It is one-to-one, so distinct values never tie."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return np.asarray(mixed, np.uint64)


def permutation(count: int, seed: int | None, *purpose: object) -> Ints:
    """The numbers below `count` in a seeded order, or in their own without a seed."""
    if seed is None:
        return np.arange(count)
    return np.argsort(scramble(np.arange(count, dtype=np.uint64), derive_seed(seed, *purpose)))


def even_keys(count: int, seed: int, *purpose: object) -> NDArray[np.float64]:
    """Seeded numbers from 0 to 1, of which those in any interval are at about equal distances in the array.

    Sorting by them is a shuffle in which every stretch is a systematic sample. Of 64 in a row, each tenth of the
    array has 6 or 7 as a rule, where a plain shuffle gives anything from 2 to 11.
    """
    # A lattice is even at all scales if its step has a continued fraction of small terms, as the golden ratio does.
    terms, numerator, denominator = derive_seed(seed, "step", *purpose), 0, 1
    for place in range(62):
        numerator, denominator = denominator, (2 if terms >> place & 3 == 3 else 1) * denominator + numerator
    step, offset = (numerator << 64) // denominator, derive_seed(seed, "offset", *purpose) << 1
    keys = np.arange(count, dtype=np.uint64) * np.uint64(step) + np.uint64(offset)
    return (keys >> np.uint64(11)) / 2**53
