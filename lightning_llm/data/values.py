"""Plain values from a program's objects and from a table's cells, and the content by which they are told apart."""

import ast
import pickle
import re
import warnings
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import orjson
import xxhash

_SCALARS = (str, int, float, bool, bytes, type(None))
_OPENS = re.compile(r"\s*[\[{]")


def plain(value: Any) -> Any:
    """Tuples, arrays and tensors become lists, and paths text. A sound's samples, under `array`, stay as they are."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {key: item if key == "array" else plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else plain(item) for item in value]
    if isinstance(value, PathLike):
        return fspath(value)
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def parsed(value: Any) -> Any:
    """The list or mapping that a text spells, in JSON or as pandas writes one into a cell. Else the value itself."""
    if not isinstance(value, str) or not _OPENS.match(value):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy puts a line break, and no comma, between the items of an array.
            return orjson.loads(orjson.dumps(ast.literal_eval(re.sub(r"}\s*\n\s*{", "},{", value.strip()))))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def content_of(value: Any) -> tuple[bytes, int]:
    """Bytes that are equal for equal values, and the value's size. Files and pixels in it stand there as digests."""
    sizes = []

    def stand_in(item: Any) -> list[str]:
        data = item if isinstance(item, bytes) else _bytes_of(item)
        sizes.append(len(data))
        return [type(item).__name__, xxhash.xxh3_128_hexdigest(data)]

    try:
        content = orjson.dumps(value, stand_in, orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        # orjson refuses lone surrogates, and integers of more than 64 bits.
        content = ascii(value).encode() if not sizes else pickle.dumps(value)
    return content, len(content) + sum(sizes)


def _bytes_of(item: Any) -> bytes:
    item = item.numpy() if hasattr(item, "numpy") else item
    if not hasattr(item, "tobytes"):
        return pickle.dumps(item)
    # An array or an image, whose pickle also tells how it came to be.
    layout = [getattr(item, name, None) for name in ("shape", "dtype", "size", "mode")]
    return repr([*layout, item.getpalette() if hasattr(item, "getpalette") else None]).encode() + bytes(item.tobytes())
