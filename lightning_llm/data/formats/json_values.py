"""The bytes of one JSON value as a record, or as the reason to skip it."""

import codecs
import json
import re
from typing import Any

import orjson

from lightning_llm.data.formats.lines import NOT_UTF8
from lightning_llm.data.formats.records import Malformed

LONE_SURROGATE = Malformed("lone surrogate", "A string holds half of a UTF-16 pair.")
_TOO_DEEP = Malformed("JSON nested too deeply", "If that is meant, raise max_nesting.")
_PYTHON_STYLE = re.compile(rb"\s*[\[{][\[{\s]*'")


def parse_value(data: bytes, max_nesting: int) -> Any:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # Files that are joined with cat keep their byte-order marks.
        value = _parse_leniently(data.removeprefix(codecs.BOM_UTF8), error.msg)
    return _TOO_DEEP if _is_deeper(value, max_nesting) else value


def has_lone_surrogate(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


def _parse_leniently(data: bytes, complaint: str) -> Any:
    """Parse what orjson refuses. NaN and Infinity, which Python writes, pass; all else is a record to skip."""
    try:
        value = json.loads(data.decode())
        return LONE_SURROGATE if has_lone_surrogate(value) else value
    except UnicodeDecodeError:
        return NOT_UTF8
    except RecursionError:
        return _TOO_DEEP
    except ValueError:
        if _PYTHON_STYLE.match(data):
            return Malformed("single quotes", "JSON needs double quotes: write it with json.dumps, not str.")
        return Malformed("broken JSON", complaint)


def _is_deeper(value: Any, levels: int) -> bool:
    if (kind := type(value)) is not dict and kind is not list:
        return False
    if levels == 0:
        return True
    # A plain loop, since this runs for every record and most have nothing to descend into.
    for child in value.values() if kind is dict else value:
        if (type(child) is dict or type(child) is list) and _is_deeper(child, levels - 1):
            return True
    return False
