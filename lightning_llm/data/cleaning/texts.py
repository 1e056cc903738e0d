"""The text of a record of any task, as its file holds it."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Decode = Callable[[NDArray[Any]], str]

_SPEAKERS = ("role", "from")
_LABELS = (*_SPEAKERS, "type")
_SYSTEM = ("system", "developer")
_INSTRUCTIONS = (*_SYSTEM, "system_prompt", "tools", "functions")


def strings_in(
    value: Any, fields: Container[str] | None = None, decode: Decode | None = None, *, with_system: bool = True
) -> Iterator[str]:
    """Those of a record's `fields`, or of all, at any depth. `decode` gives the text of a record of token ids.

    Many conversations have one system prompt and one list of tools, which `with_system` therefore can leave out.
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        own = {str(name).strip().lower(): part for name, part in value.items()}
        if with_system or not any(str(own.get(name)).lower() in _SYSTEM for name in _SPEAKERS):
            for name, part in own.items():
                is_text = name not in _LABELS or not isinstance(part, str)
                if is_text and (fields is None or name in fields) and (with_system or name not in _INSTRUCTIONS):
                    yield from strings_in(part, None, decode if name == "input_ids" else None, with_system=with_system)
    elif isinstance(value, np.ndarray) or (isinstance(value, list) and value and type(value[0]) is int):
        if decode is not None and (isinstance(value, np.ndarray) or all(type(item) is int for item in value)):
            yield decode(np.asarray(value))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from strings_in(part, with_system=with_system)
