"""The files that a run appends to. After a restart each reads as if the run had never stopped."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_llm.console import printable, printable_json
from lightning_llm.data.atomic import atomic


def read_metrics(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(_whole_lines(path)))


def read_samples(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, _whole_lines(path)))


class MetricsFile:
    """`metrics.csv`, with one row a step. Opening it drops the rows after `step`, which will be trained again."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        self._columns = ["step"]
        self._rewrite([row for row in read_metrics(path) if int(row["step"]) <= step])

    def append(self, row: Mapping[str, float]) -> None:
        text = {_as_text(name): str(value) if isinstance(value, int) else f"{value:.8g}" for name, value in row.items()}
        if text.keys() <= set(self._columns):
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerow(text)
        else:
            self._rewrite([*read_metrics(self._path), text])

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self._path, text.getvalue())


class SamplesFile:
    """`samples.jsonl`, with one JSON object a sample. Opening it drops the samples after `step`."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        if path.exists():
            write_text(path, "".join(line for line in _whole_lines(path) if json.loads(line)["step"] <= step))

    def append(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        if lines := [printable_json({"step": step, **sample}) + "\n" for sample in samples]:
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(lines)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, printable_json(value, indent=2) + "\n")


def _as_text(name: str) -> str:
    """A heading that a spreadsheet does not take for a formula. Every other cell is a number."""
    shown = printable(name).replace("\n", " ").replace("\t", " ")
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def _whole_lines(path: Path) -> list[str]:
    """A file's complete lines. A kill can cut the last line anywhere, even inside a character."""
    content = path.read_bytes() if path.exists() else b""
    return [line.decode() + "\n" for line in content.split(b"\n")[:-1]]
