"""The option `skip`: records and steps that keep their place in the plan, and get no weight."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from lightning_llm.data.formats import ReadOptions, open_reader, place
from lightning_llm.data.planning.plan import Plan
from lightning_llm.data.planning.window import Window
from lightning_llm.data.secrets import redact
from lightning_llm.errors import UserError, suggestion

Skipped = int | str | Path | dict[str, Any]
SkipOption = list[Skipped] | int | str | Path | None

_RANGE = r"(?P<first>[1-9]\d*)(?:-(?P<last>[1-9]\d*))?"
_FORMS = "a step (120), steps (120-130), a record (chats.jsonl:41), records (chats.jsonl:41-50) or a file of scores"


def as_fields(name: str, position: int) -> dict[str, Any]:
    """A record's place in JSON. Far into a huge file, where lines are not counted, it has a `byte`."""
    return {"file": name, "line": position} if position > 0 else {"file": name, "line": None, "byte": -position}


def place_of(fields: Mapping[str, Any]) -> str:
    return place(fields["file"], fields.get("line") or -fields["byte"])


@dataclass(frozen=True)
class Skip:
    steps: tuple[range, ...] = ()
    records: tuple[tuple[str, range], ...] = ()
    """A file and positions in it."""

    @classmethod
    def of(cls, option: SkipOption) -> "Skip":
        entries = [] if option is None else option if isinstance(option, list | tuple) else [option]
        found = [each for entry in entries for each in _parsed(entry)]
        return cls(tuple(r for name, r in found if name is None), tuple((name, r) for name, r in found if name))

    def among(self, names: Sequence[str]) -> "Skipper":
        """`names` are those of the files of `train`."""
        meant = {given: _file_meant(given, names) for given in dict(self.records)}
        return Skipper(self.steps, ((meant[given], positions) for given, positions in self.records))


class Skipper:
    def __init__(self, steps: Sequence[range] = (), records: Iterable[tuple[str, range]] = ()) -> None:
        self._steps = steps
        self._single: set[tuple[str, int]] = set()
        self._stretches: dict[str, list[range]] = {}
        for name, positions in records:
            if len(positions) == 1:
                self._single.add((name, positions[0]))
            else:
                self._stretches.setdefault(name, []).append(positions)

    def applied(self, window: Window, plan: Plan, step: int, numbers: range) -> Plan:
        """The plan for a step of the window. `numbers` are the run's steps that take its micro-batches."""
        if any(number in steps for steps in self._steps for number in numbers):
            return plan.without(step, frozenset(plan.records(step)))
        records = plan.records(step) if self._single or self._stretches else []
        named = frozenset(record for record in records if any(map(self._names, window.origins(record))))
        return plan.without(step, named) if named else plan

    def _names(self, origin: tuple[str, int]) -> bool:
        return origin in self._single or any(origin[1] in each for each in self._stretches.get(origin[0], ()))


def _parsed(entry: Skipped) -> Iterator[tuple[str | None, range]]:
    """Steps come without a file."""
    if isinstance(entry, Mapping) and "file" in entry and (entry.get("line") or entry.get("byte")):
        entry = place_of(entry)
    text = os.fspath(entry) if isinstance(entry, Path) else str(entry)
    if found := re.fullmatch(rf"(?:(?P<file>.+):)?{_RANGE}", text):
        if not (numbers := range(int(found["first"]), int(found["last"] or found["first"]) + 1)):
            raise UserError(f"skip has {redact(text)}, which ends before it begins.")
        yield found["file"] and redact(found["file"]), numbers
    elif found := re.fullmatch(r"(.+), byte (\d+)", text):
        yield found[1], range(-int(found[2]), 1 - int(found[2]))
    elif isinstance(entry, str | Path) and (path := Path(text).expanduser()).is_file():
        for _, position, line in open_reader(path, text, ReadOptions()).records():
            if not (isinstance(line, Mapping) and "file" in line):
                raise UserError(
                    f"skip names {text}, but {place(text, position)} has no file and line, as score writes."
                )
            yield from _parsed(dict(line))
    else:
        raise UserError(f"skip has {redact(text):.200}, which is not {_FORMS}.")


def _file_meant(given: str, names: Sequence[str]) -> str:
    """By the name that messages show, by another path to the same file, or by an end of its name that is unique."""
    if given in names:
        return given
    path, ending = Path(given).expanduser().resolve(), PurePath(given).parts
    found = [name for name in names if Path(name).resolve() == path]
    found = found or [name for name in names if PurePath(name).parts[-len(ending) :] == ending]
    if len(found := list(dict.fromkeys(found))) > 1:
        raise UserError(f"skip names {given}, which may be {found[0]} or {found[1]}. Give more of its path.")
    if not found:
        raise UserError(f"skip names {given}, which is not a file of train.{suggestion(given, names)}")
    return found[0]
