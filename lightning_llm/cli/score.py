"""`lightning-llm score`."""

import argparse
import heapq
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_llm.cli.terminal import loading_libraries
from lightning_llm.errors import UserError

_LONGEST_TEXT = 600
_WIDEST_COLUMN, _MOST_COLUMNS = 30, 5


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    epilog = "Any other option is one of fit's, such as --ckpt_path or --trainer.devices, and follows these."
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary, epilog=epilog, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder. Its latest checkpoint judges.")
    parser.add_argument("files", metavar="FILES", nargs="+", help="Files, folders, globs or URLs, or a source as JSON.")
    parser.add_argument("--output", type=Path, help="The file of JSON lines. Default: the run's record_scores.jsonl.")
    parser.add_argument("--worst", type=int, default=10, help="How many of the worst records to show. Default: 10.")
    first_other = next((place for place, each in enumerate(arguments) if _is_of_fit(each)), len(arguments))
    options = parser.parse_args(arguments[:first_other])
    if not (config := (run := options.run.expanduser()) / "config.yaml").is_file():
        raise UserError(f"{run} has no config.yaml. For a run from Python, trainer.predict gives the same.")
    if (output := (options.output or run / "record_scores.jsonl").expanduser()).exists() and not _is_scores(output):
        raise UserError(f"{output} holds something other than scores, which would be lost. Choose another --output.")

    with loading_libraries():
        from lightning_llm.cli.run import execute
        from lightning_llm.cli.tables import show
        from lightning_llm.console import is_first_rank, printable_json, say
        from lightning_llm.data.atomic import atomic

    sources = ", ".join(each if each.startswith("{") else json.dumps(each) for each in options.files)
    settings = [f"--config={config}", f"--trainer.default_root_dir={run}", f"--data.predict=[{sources}]"]
    lines = execute("predict", summary, [*settings, *arguments[first_other:]])
    if is_first_rank():
        with atomic(output) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(printable_json(line) + "\n" for line in lines)
        show(_worst(lines, options.worst))
        say(f"Wrote the scores of {len(lines):,} records to {output}")


def _is_of_fit(argument: str) -> bool:
    return argument.startswith(("--model", "--data", "--trainer", "--config", "--ckpt_path", "--seed_everything"))


def _is_scores(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) in (b"", b'{"file":')


def _worst(lines: Sequence[Mapping[str, Any]], count: int) -> Any:
    """A loss that is not finite is the worst of all, unless the record had nothing to predict."""
    from lightning_llm.core.datamodule.tables import Table
    from lightning_llm.data.skipping import place_of

    judged = (line for line in lines if line.get("targets", 1))
    worst = heapq.nlargest(count, judged, key=lambda line: math.inf if line["loss"] is None else line["loss"])
    names = [
        name
        for name in (worst[0] if worst else ())
        if name not in ("file", "line", "byte", "targets", "scores") and "/" not in name
    ]
    is_wide = any(len(_shown(line[name])) > _WIDEST_COLUMN for line in worst for name in names)
    if is_wide or len(names) > _MOST_COLUMNS:
        return Table(["worst records", ""], "ll", [[place_of(line), _as_lines(line, names)] for line in worst])
    rows = [[place_of(line), *(_shown(line[name]) for name in names)] for line in worst]
    return Table(["worst records", *names], "l" + "".join("lr"[not isinstance(worst[0][n], str)] for n in names), rows)


def _as_lines(line: Mapping[str, Any], names: Sequence[str]) -> str:
    """For what would not fit a terminal as columns: the numbers together, and then each text by itself."""
    numbers = ", ".join(f"{name} {_shown(line[name])}" for name in names if not isinstance(line[name], str))
    return "\n".join([numbers, *(f"{name}: {_shown(line[name])}" for name in names if isinstance(line[name], str)), ""])


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(_shown, value))
    if isinstance(value, str):
        return value if len(value) <= _LONGEST_TEXT else value[: _LONGEST_TEXT - 3] + "..."
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else f"{value:,}"
