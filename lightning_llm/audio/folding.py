"""The one spelling that a transcript is trained and scored in."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

Case = Literal["lower", "upper"]

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_NOT_IN_A_WORD = re.compile(r"(?<!\w)'|'(?!\w)|[^\w\s']|_")


@dataclass(frozen=True)
class Folding:
    """Gives composed characters with single spaces between words. An apostrophe inside a word is no punctuation."""

    case: Case | None = None
    strip_punctuation: bool = False

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
        if self.strip_punctuation:
            text = _NOT_IN_A_WORD.sub(lambda match: _unpunctuated(match[0]), text.replace("’", "'"))
        return " ".join((text if self.case is None else getattr(text, self.case)()).split())


def _unpunctuated(symbol: str) -> str:
    if not unicodedata.category(symbol).startswith("P"):
        return symbol
    # Chinese and Japanese put no space where a mark was.
    return "" if unicodedata.east_asian_width(symbol) in "WF" else " "
