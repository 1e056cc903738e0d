"""The counts behind word and character error rates, and the normalisers that texts pass through first."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from huggingface_hub import hf_hub_download
from rapidfuzz.distance import Levenshtein
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from lightning_llm.data.fingerprint import Unknowable, fingerprint
from lightning_llm.data.hashing import digest
from lightning_llm.errors import UserError, import_function, one_line, suggestion

EDITS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}
COUNTS = ("words", "word_errors", *EDITS.values(), "characters", "character_errors")
SPELLINGS_FILE = "normalizer.json"

_NAMES = ("whisper_english", "whisper_basic")
_WITH_SPELLINGS = "openai/whisper-tiny"


class Normalizer:
    """`ASRModule` explains `given`. `spellings` are Whisper's, from British to American, if the model has them."""

    def __init__(self, given: str | Callable[[str], str], spellings: Mapping[str, str] | None = None) -> None:
        self.spellings = spellings
        if isinstance(given, str) and given not in _NAMES and not {".", ":"} & set(given):
            known = f"{', '.join(_NAMES)} or the import path of a function"
            raise UserError(f'normalizer "{given}" is not one of {known}.{suggestion(given, _NAMES)}')
        self._given = given if given in _NAMES else import_function("normalizer", given)

    def __call__(self, text: str) -> str:
        return " ".join(self._function(text).split())

    @cached_property
    def key(self) -> str:
        if isinstance(self._given, str):
            return digest(self._given, self._given == "whisper_english" and self._spellings())
        try:
            return fingerprint(self._given)
        except Unknowable as cause:
            raise UserError(f"normalizer {cause}. Give a function that depends on the text alone.") from cause

    @cached_property
    def _function(self) -> Callable[[str], str]:
        if not isinstance(self._given, str):
            return self._given
        return EnglishTextNormalizer(self._spellings()) if self._given == "whisper_english" else BasicTextNormalizer()

    def _spellings(self) -> Mapping[str, str]:
        self.spellings = self.spellings or _whispers_spellings()
        return self.spellings


def errors_of(said: str, heard: str) -> dict[str, int]:
    """Of one clip. A space is a character."""
    edits = Counter(edit.tag for edit in Levenshtein.editops(said.split(), heard.split()))
    counts = len(said.split()), edits.total(), *(edits[tag] for tag in EDITS), len(said)
    return dict(zip(COUNTS, (*counts, Levenshtein.distance(said, heard)), strict=True))


def summed(clips: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals = sum(map(Counter, clips), Counter[str]())
    return {name: totals[name] for name in COUNTS}


def rates_of(counts: Mapping[str, float]) -> dict[str, float]:
    """The three kinds of edit are shares of the words too, so they add up to `wer`."""
    words, characters = max(counts["words"], 1), max(counts["characters"], 1)
    rates = {"wer": counts["word_errors"] / words, "cer": counts["character_errors"] / characters}
    return rates | {name: counts[name] / words for name in EDITS.values()}


def _whispers_spellings() -> dict[str, str]:
    try:
        return dict(json.loads(Path(hf_hub_download(_WITH_SPELLINGS, SPELLINGS_FILE)).read_bytes()))
    except Exception as error:  # The Hub's client has exception types of its own.
        raise UserError(
            f"The normalizer whisper_english needs normalizer.json of {_WITH_SPELLINGS}, which cannot be fetched: "
            f"{one_line(error)} Choose whisper_basic, which needs no file."
        ) from error
