"""`demo://preferences`: the questions of `demo://chat`, with the right answer preferred to an evasive or wrong one."""

import random
from collections.abc import Iterator
from pathlib import Path

from lightning_llm.demos.data import write_records
from lightning_llm.demos.data.chat import facts

_EVASIONS = ("Look it up yourself.", "No idea, and I do not care.", "Ask someone else.")


def write(folder: Path) -> Path:
    return write_records(folder / "preferences-1.jsonl", _pairs())


def _pairs() -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for fact in facts():
        for rejected in [rng.choice(_EVASIONS), *rng.sample(fact.wrong_answers, 2)]:
            yield {"prompt": fact.question, "chosen": fact.answer, "rejected": rejected}
