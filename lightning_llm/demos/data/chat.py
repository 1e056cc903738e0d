"""`demo://chat`: small questions with one right answer each, which a tiny model can learn in a minute."""

import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llm.demos.data import write_records

_NAMES = {
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "month": "January February March April May June July August September October November December".split(),  # noqa: SIM905
    "letter": list(string.ascii_uppercase),
}
_OPENINGS = ("", "Tell me: ", "Quick question. ", "Hello! ")


class Fact(NamedTuple):
    question: str
    answer: str
    wrong_answers: list[str]


def write(folder: Path) -> Path:
    return write_records(folder / "chat-1.jsonl", _conversations())


def facts() -> Iterator[Fact]:
    for kind, names in _NAMES.items():
        for number, name in enumerate(names):
            for word, neighbour in (("after", number + 1), ("before", number - 1)):
                if kind != "letter" or 0 <= neighbour < len(names):
                    answers = [f"The {kind} {word} {name} is {other}." for other in names]
                    right = answers.pop(neighbour % len(names))
                    yield from (Fact(f"{hello}What comes {word} {name}?", right, answers) for hello in _OPENINGS)


def _conversations() -> Iterator[dict[str, Any]]:
    rng, known = random.Random(0), list(facts())
    for _ in range(3000):
        messages = [{"role": "system", "content": "Be brief."}] * (rng.random() < 0.2)
        for fact in rng.sample(known, rng.choice([1, 1, 2])):
            messages += [{"role": "user", "content": fact.question}, {"role": "assistant", "content": fact.answer}]
        yield {"messages": messages}
