"""Sizes in bytes, as people write them."""

import re

from lightning_llm.errors import UserError

_SIZE = re.compile(r"([\d_]{1,40}(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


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


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
