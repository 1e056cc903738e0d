"""What a person sees while things run: bars in a terminal or a notebook, plain lines anywhere else."""

import json
import os
import re
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

# Standard error, so that a command's result on standard output can be piped. Data is never read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 10
# Control characters but for tab and line feed, other line ends, overrides of the writing direction, and surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e\ud800-\udfff]")


def is_first_rank() -> bool:
    """Whether this process speaks for the job, as far as the launcher's environment tells."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that data cannot drive the terminal."""
    return _UNSAFE.sub(lambda found: repr(found[0])[1:-1], text)


def printable_json(value: object, indent: int | None = None) -> str:
    """JSON that keeps the letters of every language, and escapes what `printable` does."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(message: str) -> None:
    """Print a line once for the whole job."""
    if is_first_rank():
        console.print(printable(message), soft_wrap=True)


class Meter:
    """Shows how far a piece of work is and how long the rest will take. Silent on all ranks but the first."""

    def __init__(self, title: str, *, done: float = 0.0) -> None:
        self._title = title
        self._started = self._last_line = time.monotonic()
        self._done_at_start = done
        self._bar: Progress | None = None
        if is_first_rank() and (console.is_terminal or console.is_jupyter):
            text = TextColumn("{task.fields[status]}", markup=False)
            self._bar = Progress(title, BarColumn(20), text, console=console, transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(title, total=1.0, status="")
            self._bar.update(self._task, completed=done)
            self._bar.start()

    def update(self, done: float | None, status: str = "", *, announce: bool = False) -> None:
        """Move to the share `done`, if it is known. Without a bar, `announce` prints a line even if none is due."""
        now = time.monotonic()
        if done is not None and done > self._done_at_start:
            left = (now - self._started) * (1 - done) / (done - self._done_at_start)
            status = f"{done:.0%}  {status}".rstrip() + f"  {timedelta(seconds=round(max(left, 0)))} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=done, status=status)
        elif announce or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{self._title}  {status}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
