"""Sizes in bytes and counts of tokens, as people write them."""

import re
from decimal import Decimal

from lightning_llm.errors import UserError

_SIZE = re.compile(r"([\d_]{1,40}(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_COUNT = re.compile(r"(\d[\d_]{0,40}(?:\.\d+)?(?:e\+?\d\d?)?)\s*([kmbt]?)", re.IGNORECASE)


def parse_size(setting: str, value: int | str) -> int:
    """Bytes in a size such as `50GB`, `1.5 GiB` or `4096`. `setting` names it in an error."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        size = int(float(number.replace("_", "") or 0) * (1024 if binary else 1000) ** power)
        if size > 0:
            return size
    raise UserError(f"{setting} is {value!r}, but it must be a size above zero, such as 500MB or 50GB.")


def parse_count(setting: str, value: float | str) -> int:
    """A number such as `10B`, `1.5M` or `2e9`, where B is a billion. `setting` names it in an error."""
    if match := _COUNT.fullmatch(str(value).strip()):
        count = Decimal(match[1].replace("_", "")) * 1000 ** " kmbt".index(match[2].lower() or " ")
        if count >= 1:
            return int(count)
    raise UserError(f"{setting} is {value!r}, but it must be a number of tokens, such as 500K, 20M, 10B or 2T.")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
