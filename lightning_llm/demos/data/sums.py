"""`demo://sums`: every sum of two small numbers, as `question` and `answer`. It serves SFT and GRPO alike."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from lightning_llm.demos.data import write_records

_NUMBERS = range(10, 50)


def write(folder: Path) -> Path:
    return write_records(folder / "sums-1.jsonl", sums())


def sums() -> Iterator[dict[str, str]]:
    return ({"question": f"{a}+{b}", "answer": str(a + b)} for a, b in product(_NUMBERS, repeat=2))
