"""Runs as one HTML page that needs no other file, runs no script and loads nothing."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lightning_llm.cli.tables import scores_table, settings_table
from lightning_llm.console import printable
from lightning_llm.core.datamodule.survey import tables_of_report
from lightning_llm.core.datamodule.tables import Cell, Table, Tables
from lightning_llm.data.secrets import redact
from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.runtime.callbacks.journal import read_samples
from lightning_llm.runtime.scores import read_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_llm.cli.plot import Curves

_OPEN_STEPS = 6
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 76em; margin: 2em auto; }
body { padding: 0 1em; } h2 { margin-top: 1.8em; border-bottom: 1px solid #d0d7de; } nav a { margin-right: 1.2em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; } th { background: #f6f8fa; }
td, th { padding: .25em .8em; border-bottom: 1px solid #e5e9ed; vertical-align: top; overflow-wrap: break-word; }
td { max-width: 44em; } section { overflow-x: auto; } summary { cursor: pointer; margin-bottom: .8em; }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); gap: .5em; }
svg { width: 100%; height: auto; }
"""


def page(runs: Mapping[str, Path], curves: Mapping[str, "Curves"], figures: Sequence["Figure"]) -> str:
    scores: dict[str, list[dict[str, Any]]] = {}
    for run, each in ((run, each) for run, folder in runs.items() for each in read_scores(folder)):
        scores.setdefault(_model_of(run, each), []).append(each)
    settings = settings_table({run: _settings(folder) for run, folder in runs.items()})
    sections = {
        "Latest values": _html(_latest(curves)),
        "Curves": f'<div class="curves">{"".join(_as_svg(figure, n) for n, figure in enumerate(figures))}</div>',
        "Scores": _html(scores_table(scores)) if scores else "",
        "Settings that differ" if len(runs) > 1 else "Settings": _html(settings) if settings.rows else "",
        "Data": "".join(_titled(run, _data(folder)) for run, folder in runs.items()),
        "Samples": "".join(_titled(run, _samples(folder)) for run, folder in runs.items()),
    }
    filled = list(enumerate((title, body) for title, body in sections.items() if body))
    links = "".join(f'<a href="#s{number}">{title}</a>' for number, (title, _) in filled)
    body = "".join(f'<section><h2 id="s{number}">{title}</h2>{body}</section>' for number, (title, body) in filled)
    title = escape(printable(", ".join(runs)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1><nav>{links}</nav>{body}</html>\n"
    )


def _html(*tables: Table) -> str:
    """A run's own files hold no secret, but one that a person has edited may."""

    def clean(cell: Cell) -> Cell:
        return redact(cell) if isinstance(cell, str) else cell

    rows = [[[clean(cell) for cell in row] for row in table.rows] for table in tables]
    notes = [list(map(redact, table.notes)) for table in tables]
    return Tables(t._replace(rows=r, notes=n) for t, r, n in zip(tables, rows, notes, strict=True)).as_html()


def _titled(run: str, body: str) -> str:
    return body and f"<h3>{escape(printable(run))}</h3>{body}"


def _model_of(run: str, score: Mapping[str, Any]) -> str:
    return f"{run}/{score['export']}" + (f", step {score['step']:,}" if score["step"] else "")


def _latest(curves: Mapping[str, "Curves"]) -> Table:
    logged = dict.fromkeys(name for own in curves.values() for name in own)
    names = [name for name in logged if name == "train/loss" or not name.startswith("train/")]
    rows = [["step", *(f"{max(steps[-1] for steps, _ in own.values()):,}" for own in curves.values())]]
    rows += [[name, *(f"{own[name][1][-1]:.4g}" if name in own else "" for own in curves.values())] for name in names]
    return Table(["", *curves], "l" + "r" * len(curves), rows)


def _as_svg(figure: "Figure", number: int) -> str:
    """Text stays text, so the browser's fonts show any script. The salt keeps the ids of the figures apart."""
    import matplotlib as mpl

    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": str(number)}):
        figure.savefig(
            drawn := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # matplotlib's own style sheet would apply to the whole page.
    return re.sub(r"\A.*?(?=<svg)|<style.*?</style>", "", drawn.getvalue(), flags=re.DOTALL)


def _settings(run: Path) -> dict[str, Any]:
    """A run from Python has no config, but its export knows most of them."""
    if not (path := run / "config.yaml").is_file():
        notes = notes_of(run / "model") or notes_of(run / "best")
        return dict(notes.get("card", {}).get("settings", {}))
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {one_line(error)}") from error


def _data(run: Path) -> str:
    report = json.loads(path.read_bytes()) if (path := run / "data_report.json").is_file() else {}
    if "sources" not in report:
        return ""
    unit = notes_of(run / "model").get("card", {}).get("data", {}).get("unit", "tokens")
    note = "" if report.get("whole_epoch") else "<p>The run has read only a part of its first epoch.</p>"
    return note + _html(*tables_of_report(report, unit))


def _samples(run: Path) -> str:
    """Some steps from the first to the last, with the others folded away."""
    samples = read_samples(run / "samples.jsonl")
    steps = sorted({sample["step"] for sample in samples})
    chosen = {steps[round(n * (len(steps) - 1) / (_OPEN_STEPS - 1))] for n in range(_OPEN_STEPS)} if steps else set()
    shown, others = ([each for each in samples if (each["step"] in chosen) == is_open] for is_open in (True, False))
    folded = f"<details><summary>The other steps</summary>{_html(*_sample_tables(others))}</details>" if others else ""
    return _html(*_sample_tables(shown)) + folded


def _sample_tables(samples: Sequence[Mapping[str, Any]]) -> Iterator[Table]:
    """A table for each kind of sample, in which those of one prompt follow each other."""
    for keys in dict.fromkeys(tuple(sample) for sample in samples):
        alike = [sample for sample in samples if tuple(sample) == keys]
        first = {str(each[keys[1]]): place for place, each in reversed(list(enumerate(alike)))} if keys[1:] else {}
        alike.sort(key=lambda each: first[str(each[keys[1]])] if first else 0)
        yield Table(
            keys, "r" + "l" * (len(keys) - 1), [[_sample_cell(value) for value in each.values()] for each in alike]
        )


def _sample_cell(value: Any) -> Cell:
    if isinstance(value, str | list | dict):
        return [(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), False)]
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
