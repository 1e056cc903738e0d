"""The data behind `demo://NAME`: each module here writes one file from what every Python has, with no download."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from lightning_llm.console import Meter
from lightning_llm.data.atomic import atomic


def write_records(path: Path, records: Iterable[Any]) -> Path:
    """Unless the file is there already, in which case `records` is never read."""
    if not path.exists():
        with atomic(path) as partial, Meter("Writing the demo data, once"):
            partial.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))
    return path
