"""`lightning-llm plot`."""

import argparse
import math
import os
import warnings
from collections.abc import Collection, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_llm.errors import UserError, import_extra, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curves = dict[str, tuple[list[int], list[float]]]
"""Steps and values, by metric."""


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="Run folders.")
    parser.add_argument("--metrics", nargs="+", help="Columns of metrics.csv, such as val/loss. Default: all.")
    parser.add_argument(
        "--output",
        type=Path,
        help="A .png, .svg or .pdf file, or .html for a whole report. Default: the first run's metrics.png.",
    )
    options = parser.parse_args(arguments)
    folders = _by_short_name(options.runs)
    runs = {name: read_curves(folder) for name, folder in folders.items()}
    known = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    for name in set(options.metrics or ()) - set(known):
        raise UserError(f"No run has logged {name}.{suggestion(name, known)} They have: {', '.join(known)}.")
    output = (options.output or options.runs[0] / "metrics.png").expanduser()
    import_extra("matplotlib", "plot", "A plot")
    try:
        if output.suffix.lower() in (".html", ".htm"):
            _write_page(output, folders, runs, options.metrics or known)
        else:
            draw(runs, options.metrics or known).savefig(output, dpi=120)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"{output} cannot be written: {error}") from error
    print(f"Wrote {output}")


def _by_short_name(runs: Sequence[Path]) -> dict[str, Path]:
    """Each run without the folders that all of them lie in."""
    folders = [run.expanduser().resolve() for run in runs]
    common = os.path.commonpath([folder.parent for folder in folders])
    return {str(folder.relative_to(common)): run.expanduser() for folder, run in zip(folders, runs, strict=True)}


def read_curves(run: Path) -> Curves:
    from lightning_llm.runtime.callbacks.journal import read_metrics

    curves: Curves = {}
    for row in read_metrics(run / "metrics.csv"):
        for name, value in row.items():
            if value and name not in ("step", "epoch"):
                steps, values = curves.setdefault(name, ([], []))
                steps.append(int(row["step"]))
                values.append(float(value))
    if not curves:
        raise UserError(f"{run} has no metrics.csv with a step in it. Give a run's trainer.default_root_dir.")
    return curves


def draw(runs: dict[str, Curves], metrics: Sequence[str]) -> "Figure":
    """One panel for each quantity, so that training and validation loss share one."""
    from matplotlib.figure import Figure

    panels = _panels(runs, metrics)
    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.4 * columns, 3.4 * rows), layout="constrained")
    for number, (quantity, names) in enumerate(panels.items(), 1):
        _fill(figure.add_subplot(rows, columns, number, title=quantity, xlabel="step"), runs, names)
    return figure


def _write_page(output: Path, folders: dict[str, Path], runs: dict[str, Curves], metrics: Sequence[str]) -> None:
    from lightning_llm.cli.page import page

    # The browser draws the text, so it does not matter which letters matplotlib's font lacks.
    with warnings.catch_warnings(action="ignore"):
        figures = [draw(runs, names) for names in _panels(runs, metrics).values()]
        output.write_text(page(folders, runs, figures), "utf-8")


def _panels(runs: dict[str, Curves], metrics: Sequence[str]) -> dict[str, list[str]]:
    logged = {name for curves in runs.values() for name in curves}
    panels: dict[str, list[str]] = {}
    for name in sorted(metrics, key=lambda name: not name.endswith("/loss")):
        panels.setdefault(_quantity(name, logged), []).append(name)
    return panels


def _quantity(name: str, logged: Collection[str]) -> str:
    """A metric's name without its split and source: `val/web/loss` is a loss, as `val/loss` shows."""
    split, _, rest = name.partition("/")
    of_source = rest.partition("/")[2]
    is_by_source = f"{split}/{of_source}" in logged and (split != "train" or of_source == "loss")
    return of_source if is_by_source else rest or name


def _fill(axes: "Axes", runs: dict[str, Curves], names: Sequence[str]) -> None:
    """Draw the metrics of one panel. With several runs, each has one colour in all panels."""
    for number, (run, curves) in enumerate(runs.items()):
        markers = cycle("os^Dv")
        for name in (name for name in names if name in curves):
            label = name.removesuffix(f"/{axes.get_title()}")
            style: dict[str, Any] = (
                {"label": f"{run}: {label}", "color": f"C{number}"} if len(runs) > 1 else {"label": label}
            )
            if not name.startswith("train"):
                style |= {"marker": next(markers), "markersize": 5, "linestyle": "--", "zorder": 3}
            axes.plot(*curves[name], linewidth=1, **style)
    axes.grid(alpha=0.3)
    axes.locator_params("x", integer=True)
    # Names come from paths, in which a dollar sign opens no formula.
    for text in [axes.title, *axes.legend().get_texts()]:
        text.set_parse_math(False)
