"""Made-up texts, copies of them with a few changes, and the words of a text as a plain loop finds them."""

import random
import re
from itertools import accumulate

from lightning_llm import PretrainDataModule
from tests.harness.tiny import sequences_of

HEADER = "Posted by admin on 3 May | Share this page | Print\n"
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")
_SCRIPTS = {"latin": (0x61, 26), "cyrillic": (0x430, 32), "chinese": (0x4E00, 3000), "thai": (0xE01, 46)}


def made_up(count, seed=0, script="latin", words=120):
    """Words are as uneven in their use as those of a language."""
    (first, letters), rng = _SCRIPTS[script], random.Random(script)
    sizes = (1, 2) if script == "chinese" else (2, 7)
    known = ["".join(chr(first + rng.randrange(letters)) for _ in range(rng.randint(*sizes))) for _ in range(3000)]
    weights, rng = list(accumulate(1 / rank for rank in range(1, 3001))), random.Random(seed)
    joint = "" if script in ("chinese", "thai") else " "
    return [joint.join(rng.choices(known, cum_weights=weights, k=words)) for _ in range(count)]


def changed(text, seed=0, share=0.02):
    """With a header, and a share of the words replaced by others of the text. Each Chinese character is a word."""
    rng, spans = random.Random(seed), [found.span() for found in _WORD.finditer(text)]
    if len(spans) == 1:
        spans = [(start, start + 4) for start in range(0, len(text) - 4, 4)]
    result = text
    for start, stop in sorted(rng.sample(spans, round(share * len(spans))), reverse=True):
        result = result[:start] + text[slice(*rng.choice(spans))] + result[stop:]
    return HEADER + result


def runs_in(text, length):
    words = _WORD.findall(text.lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def texts_of(batches):
    return [bytes(ids[:-1]).decode() for batch in batches for ids in sequences_of(batch)]


def data_of(train, **options):
    if isinstance(train, list) and isinstance(train[0], str):
        train = [{"text": text} for text in train]
    return PretrainDataModule(train, **{"tokenizer": "bytes", "max_length": 4096} | options)


def trained(train, **options):
    return texts_of(data_of(train, **options).train_dataloader())
