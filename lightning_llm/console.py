"""What a person sees while things run: bars in a terminal or a notebook, plain lines anywhere else."""

import json
import math
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from html import escape
from typing import Any

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, Progress, Task, TextColumn
from rich.table import Column

# Standard error, so that a command's result on standard output can be piped. Data is never read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)

# Control characters but for tab and line feed, other line ends, overrides of the writing direction, and surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_DISPLAYS = 0.5
_is_silenced = ContextVar("is_silenced", default=False)


def is_first_rank() -> bool:
    """Whether this process speaks for the job, as far as the launcher's environment tells."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def can_redraw() -> bool:
    """Whether a terminal shows what is said. A notebook's `!command` has one that cannot move its cursor."""
    return sys.stderr.isatty() and console.is_interactive and "JPY_PARENT_PID" not in os.environ


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that data cannot drive the terminal."""
    return _UNSAFE.sub(lambda found: repr(found[0])[1:-1], text)


def printable_json(value: object, indent: int | None = None) -> str:
    """JSON that keeps the letters of every language, and escapes what `printable` does."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


@contextmanager
def silenced() -> Iterator[None]:
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def say(message: str) -> None:
    """Print a line once for the whole job."""
    if not is_first_rank() or _is_silenced.get():
        return
    if _in_notebook():
        # A notebook paints standard error red.
        print(printable(message), flush=True)
    elif isinstance(sys.stderr, FileProxy):
        # A bar is showing, perhaps Lightning's own. Its next redrawing would wipe a line that went past it.
        print(printable(message), file=sys.stderr)
    else:
        console.print(printable(message), soft_wrap=True)


class Meter(AbstractContextManager["Meter"]):
    """Shows how far a piece of work is and how long the rest will take. Silent on all ranks but the first.

    When it is closed its bar goes away, unless it `stays`.
    """

    def __init__(self, title: str, *, stays: bool = False) -> None:
        self._title, self._stays = title, stays
        self._last_shown = time.monotonic()
        # A forked rank can print to a notebook, but not display.
        self._displays = is_first_rank() and _in_notebook() and multiprocessing.parent_process() is None
        self._output: Any = None
        # In a narrow window it is the bar that gives way.
        columns = (_whole("{task.description}"), BarColumn(20), _whole("{task.fields[status]}"))
        self._bar = Progress(
            *columns, console=console, transient=not stays, redirect_stdout=False, speed_estimate_period=math.inf
        )
        self._task = self._bar.add_task(printable(title), total=None, status="")
        if is_first_rank() and can_redraw() and not _in_notebook():
            self._bar.start()

    def update(self, done: float | None, status: str = "", *, announce: bool = False) -> None:
        """Move to the share `done`, if it is known. `announce` shows it even if no line or redrawing is due."""
        if done is not None:
            self._bar.update(self._task, total=1.0, completed=done)
            status = "  ".join(filter(None, [f"{done:.0%}", status, _clock(self._bar.tasks[0])]))
        self._bar.update(self._task, status=status)
        interval = _SECONDS_BETWEEN_DISPLAYS if self._displays else _SECONDS_BETWEEN_LINES
        is_due = announce or time.monotonic() - self._last_shown >= interval
        if is_due and not self._bar.live.is_started:
            self._last_shown = time.monotonic()
            if self._displays:
                self._display(done, status)
            else:
                say(f"{self._title}  {status}")

    def close(self) -> None:
        self._bar.live.stop()
        if self._output is not None and not self._stays:
            self._output.update({"text/plain": ""}, raw=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _display(self, done: float | None, status: str) -> None:
        """Replace one output of the notebook. Unlike rich's widget it needs no extension, and is saved."""
        bar = f'<progress {"" if done is None else f"value={done:.3f}"} style="vertical-align:middle"></progress>'
        html = f'<pre style="margin:0;font-family:monospace">{escape(self._title)}  {bar}  {escape(status)}</pre>'
        forms = {"text/plain": f"{self._title}  {status}", "text/html": html}
        if self._output is None:
            self._output = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def _clock(task: Task) -> str:
    """The time that is left, or at the end the time taken. Empty until rich has two updates to estimate from."""
    seconds, what = (task.elapsed, "elapsed") if task.finished else (task.time_remaining, "left")
    return "" if seconds is None else f"{timedelta(seconds=round(seconds))} {what}"


def _whole(text: str) -> TextColumn:
    return TextColumn(text, markup=False, table_column=Column(no_wrap=True))


def _in_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
