"""The data behind `demo://NAME`, each written as one file from what every Python has, with no download."""

import platform
import random
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from lightning_llm.console import Meter
from lightning_llm.data.atomic import atomic, partial_name, remove
from lightning_llm.demos import images, speech, text
from lightning_llm.errors import UserError, suggestion

_NAMES = {
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "month": "January February March April May June July August September October November December".split(),  # noqa: SIM905
    "letter": list(string.ascii_uppercase),
}
_OPENINGS = ("", "Tell me: ", "Quick question. ", "Hello! ")
_EVASIONS = ("Look it up yourself.", "No idea, and I do not care.", "Ask someone else.")
_NUMBERS = range(10, 50)


class _Fact(NamedTuple):
    question: str
    answer: str
    wrong_answers: list[str]


def write(name: str, folder: Path) -> Path:
    """The file of `demo://name` in `folder`, written on first use."""
    if name == "speech":
        return _write_speech(folder / "speech-1")
    made = {"chat": _conversations, "images": images.records, "preferences": _pairs, "sums": sums, "text": text.records}
    made |= {"feedback": _feedback, "products": products, "topics": _topics}
    if name not in made:
        known = sorted([*made, "speech"])
        listed = ", ".join(f"demo://{each}" for each in known)
        raise UserError(f"demo://{name} does not exist.{suggestion(name, known)} The demo sources are: {listed}.")
    version = f"python-{platform.python_version()}" if name == "text" else 1
    return _write_records(folder / f"{name}-{version}.jsonl", made[name]())


def _write_records(path: Path, records: Iterable[Any]) -> Path:
    """Unless the file is there already, in which case `records` is never read."""
    if not path.exists():
        with atomic(path) as partial, Meter("Writing the demo data, once"):
            partial.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))
    return path


def _write_speech(target: Path) -> Path:
    if not target.exists():
        partial = partial_name(target)
        try:
            (partial / "audio").mkdir(parents=True)
            _write_records(partial / "manifest.jsonl", speech.clips_in(partial))
            # The rename fails if another rank was first, whose files are the same and may be in use.
            with suppress(OSError):
                partial.rename(target)
        finally:
            remove(partial)
    return target / "manifest.jsonl"


def _facts() -> Iterator[_Fact]:
    for kind, names in _NAMES.items():
        for number, name in enumerate(names):
            for word, neighbour in (("after", number + 1), ("before", number - 1)):
                if kind != "letter" or 0 <= neighbour < len(names):
                    answers = [f"The {kind} {word} {name} is {other}." for other in names]
                    right = answers.pop(neighbour % len(names))
                    yield from (_Fact(f"{hello}What comes {word} {name}?", right, answers) for hello in _OPENINGS)


def _conversations() -> Iterator[dict[str, Any]]:
    """Small questions with one right answer each, which a tiny model can learn in a minute."""
    rng, known = random.Random(0), list(_facts())
    for _ in range(3000):
        messages = [{"role": "system", "content": "Be brief."}] * (rng.random() < 0.2)
        for fact in rng.sample(known, rng.choice([1, 1, 2])):
            messages += [{"role": "user", "content": fact.question}, {"role": "assistant", "content": fact.answer}]
        yield {"messages": messages}


def _pairs() -> Iterator[dict[str, str]]:
    """The same questions, with the right answer preferred to an evasive or wrong one."""
    rng = random.Random(0)
    for fact in _facts():
        for rejected in [rng.choice(_EVASIONS), *rng.sample(fact.wrong_answers, 2)]:
            yield {"prompt": fact.question, "chosen": fact.answer, "rejected": rejected}


def sums() -> Iterator[dict[str, str]]:
    """Every sum of two small numbers, as `question` and `answer`. It serves SFT and GRPO alike."""
    return ({"question": f"{a}+{b}", "answer": str(a + b)} for a, b in product(_NUMBERS, repeat=2))


def products() -> Iterator[dict[str, str]]:
    """As `sums`, but too hard for a tiny model that has no calculator."""
    return ({"question": f"{a}*{b}", "answer": str(a * b)} for a, b in product(_NUMBERS, repeat=2))


def _feedback() -> Iterator[dict[str, Any]]:
    """Each sum with its answer marked good, and with a near miss marked bad."""
    rng = random.Random(0)
    for record in sums():
        for miss in (0, rng.choice([-10, -2, -1, 1, 2, 10])):
            yield {"prompt": record["question"], "completion": str(int(record["answer"]) + miss), "label": not miss}


def _topics() -> Iterator[dict[str, str]]:
    """The questions, each labelled with the kind of thing that it asks for."""
    for kind, names in _NAMES.items():
        for name, word, hello in product(names, ("after", "before", "next to", "long after"), _OPENINGS):
            yield {"text": f"{hello}What comes {word} {name}?", "label": kind}
