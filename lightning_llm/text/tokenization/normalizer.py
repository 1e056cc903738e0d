"""Normalising Chinese, Japanese, Korean and Latin text without NFKC, which would also rewrite punctuation."""

import re
import unicodedata

_REMOVED = re.compile("[\x7f\ufeff\ufff0-\uffff]")
# Full-width digits and Latin letters, and the half-width katakana block.
_OTHER_WIDTH = re.compile("[\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff61-\uff9f]+")


def normalize(text: str) -> str:
    """One line in NFC, with ASCII letters and digits, full-width katakana, and single spaces between its words."""
    text = _OTHER_WIDTH.sub(lambda run: unicodedata.normalize("NFKC", run[0]), _REMOVED.sub("", text))
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_lines(text: str) -> str:
    """Normalise each line on its own, so that a document keeps its paragraphs."""
    return "\n".join(map(normalize, text.split("\n")))
