"""Train language and speech models on the stock Lightning Trainer, straight from raw files."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

# The stub lists the public names. Each is imported on first use: Lightning takes seconds to load, and much needs none.
_STUB = Path(__file__).with_suffix(".pyi").read_text()
_HOMES = {name: module for module, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
