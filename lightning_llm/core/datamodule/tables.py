"""Tables that are described once, and drawn in a terminal, as plain text or as a notebook's HTML."""

import io
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

from rich import table
from rich.console import Console, Group, RenderableType
from rich.text import Text

from lightning_llm.console import printable

Sample = list[tuple[str, bool]]
"""A sequence as stretches of text, each with whether it is trained on."""

_BAR_CHARACTERS = 40
_BAR_PIXELS = 240
# Translucent, under text of the page's own colour, so that one style serves light and dark themes.
_TRAINED = "background:rgba(46,160,67,.35);color:inherit;padding:0"
_BAR = "display:inline-block;height:.8em;background:rgba(56,132,220,.7)"


class Bar(NamedTuple):
    share: float


Cell = str | Bar | Sample


class Table(NamedTuple):
    """`align` has an l or an r for each column. `notes` follow the rows, and a terminal never breaks one."""

    headings: Sequence[Cell]
    align: str
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()


class Tabular:
    """Gives a plain value, such as a dict, the look of its `_tables` wherever it is shown."""

    def _tables(self) -> Iterator[Table]:
        raise NotImplementedError

    def __rich__(self) -> Group:
        return Group(*[part for each in self._tables() for part in ("", *_for_terminal(each))][1:])

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False)
        console.print(self, crop=False)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self._tables()))}</div>'


class Tables(Tabular):
    def __init__(self, tables: Iterable[Table]) -> None:
        self._given = list(tables)

    def _tables(self) -> Iterator[Table]:
        return iter(self._given)

    def as_html(self) -> str:
        return "".join(map(_as_html, self._given))


def _for_terminal(given: Table) -> Iterator[RenderableType]:
    drawn = table.Table(box=None, header_style="bold", pad_edge=False)
    for heading, side in zip(given.headings, given.align, strict=True):
        drawn.add_column(_as_text(heading), justify="right" if side == "r" else "left", overflow="fold")
    for row in given.rows:
        drawn.add_row(*map(_as_text, row))
    yield drawn
    yield from (Text(f"  {printable(note)}", no_wrap=True, overflow="ignore") for note in given.notes)


def _as_text(cell: Cell) -> Text:
    if isinstance(cell, Bar):
        return Text("#" * max(round(_BAR_CHARACTERS * cell.share), 1), style="blue")
    if isinstance(cell, str):
        return Text(printable(cell))
    parts = ((f"«{text}»", "green") if trained else (text, "dim") for text, trained in cell)
    return Text.assemble(*((printable(text), style) for text, style in parts))


def _as_html(given: Table) -> str:
    def row(tag: str, cells: Sequence[Cell]) -> str:
        sides = ("right" if side == "r" else "left" for side in given.align)
        parts = (f'<{tag} style="text-align:{s}">{_cell_as_html(c)}</{tag}>' for s, c in zip(sides, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells) for cells in given.rows)
    for note in given.notes:
        body += f'<tr><td colspan="{len(given.align)}" style="text-align:left;opacity:.75">{_safe(note)}</td></tr>'
    head = row("th", given.headings)
    return f'<table style="margin:0 0 1em;table-layout:auto"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _cell_as_html(cell: Cell) -> str:
    if isinstance(cell, Bar):
        return f'<span style="{_BAR};width:{max(round(_BAR_PIXELS * cell.share), 1)}px"></span>'
    if isinstance(cell, str):
        return _safe(cell)
    parts = (f'<mark style="{_TRAINED}">{_safe(text)}</mark>' if trained else _safe(text) for text, trained in cell)
    return f'<span style="font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere">{"".join(parts)}</span>'


def _safe(text: str) -> str:
    return escape(printable(text))
