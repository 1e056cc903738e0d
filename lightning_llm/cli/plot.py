"""`lightning-llm plot`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_llm.errors import UserError, import_extra, suggestion

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = dict[str, tuple[list[int], list[float]]]
"""Steps and values, by metric."""


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="Run folders.")
    parser.add_argument("--metrics", nargs="+", help="Columns of metrics.csv, such as val/loss. Default: all.")
    parser.add_argument("--output", type=Path, help="A .png, .svg or .pdf file. Default: the first run's metrics.png.")
    options = parser.parse_args(arguments)
    runs = {str(run): read_curves(run.expanduser()) for run in options.runs}
    known = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    for name in set(options.metrics or ()) - set(known):
        raise UserError(f"No run has logged {name}.{suggestion(name, known)} They have: {', '.join(known)}.")
    output = (options.output or options.runs[0] / "metrics.png").expanduser()
    figure = draw(runs, options.metrics or known)
    try:
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise UserError(f"{output} cannot be written: {error}") from error
    print(f"Wrote {output}")


def read_curves(run: Path) -> Curves:
    from lightning_llm.runtime.journal import read_metrics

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
    import_extra("matplotlib", "plot", "A plot")
    from matplotlib.figure import Figure

    panels: dict[str, list[str]] = {}
    for name in sorted(metrics, key=lambda name: not name.endswith("/loss")):
        panels.setdefault(name.rpartition("/")[2], []).append(name)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6 * columns, 3.6 * rows), layout="constrained")
    for number, (quantity, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=quantity.replace("_", " "), xlabel="step")
        for run, curves in runs.items():
            for name in (name for name in names if name in curves):
                style = {"linewidth": 1} if name.startswith("train") else {"marker": "o", "markersize": 4}
                axes.plot(*curves[name], label=f"{run}: {name}" if len(runs) > 1 else name, **style)
        axes.grid(alpha=0.3)
        # Names come from paths, in which a dollar sign opens no formula.
        for text in [axes.title, *(axes.legend().get_texts() if len(axes.lines) > 1 else ())]:
            text.set_parse_math(False)
    return figure
