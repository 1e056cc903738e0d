"""Tables that compare runs, for the terminal and for the report's page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console

from lightning_llm.core.datamodule.tables import Table, Tables


def show(*tables: Table) -> None:
    Console(force_jupyter=False).print(Tables(tables), crop=False)


def scores_table(by_model: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table:
    """A row for each metric of each task, and a column for each model. A chat template is part of the model."""
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for model, scores in by_model.items():
        for score, metric in ((each, name) for each in scores for name in each["metrics"]):
            how = [part for part in score["how"].split(", ") if part != "chat"]
            error = f" ± {score['stderr'][metric]:.4f}" if metric in score["stderr"] else ""
            chat = " (chat)" * ("chat" in score["how"])
            row = cells.setdefault((score["task"], metric, ", ".join(how)), {})
            row[model] = "; ".join(filter(None, [row.get(model), f"{score['metrics'][metric]:.4f}{error}{chat}"]))
    rows = [[*key, *(row.get(model, "") for model in by_model)] for key, row in cells.items()]
    return Table(["task", "metric", "settings", *by_model], "lll" + "r" * len(by_model), rows)


def settings_table(by_run: Mapping[str, Mapping[str, Any]]) -> Table:
    """The settings in which the runs differ. Of a single run, all that are set."""
    flat = {run: dict(_flattened(settings, "")) for run, settings in by_run.items()}
    names = dict.fromkeys(name for own in flat.values() for name in own if name != "trainer.default_root_dir")
    rows = [[name, *(own.get(name, "") for own in flat.values())] for name in names]
    shown = [row for row in rows if len(set(row[1:])) > 1 or len(flat) == 1]
    return Table(["setting", *flat], "l" * (1 + len(flat)), shown)


def _flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)
