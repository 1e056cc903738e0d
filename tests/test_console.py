"""A meter is one bar in a terminal, and a few plain lines where nothing can be redrawn."""

import io
import os
import pty
import subprocess
import sys

import pytest
from rich.console import Console
from rich.live import Live

from lightning_llm.console import say

PROGRAM = """
from lightning_llm.console import Meter
with Meter("Work", stays=True) as meter:
    for step in range(1, 101):
        meter.update(step / 100, f"step {step}", announce=step == 100)
"""


def shown(on_terminal, **environment):
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    environment = {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path), "COLUMNS": "80"} | environment
    subprocess.run([sys.executable, "-c", PROGRAM], stderr=writer, env=environment, timeout=60, check=True)
    output = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(writer)
    return output


def test_a_terminal_gets_one_line_that_is_redrawn():
    output = shown(on_terminal=True)
    assert "\r\x1b[2K" in output
    assert "100%  step 100" in output
    assert output.count("\n") == 1


@pytest.mark.parametrize(
    ("on_terminal", "environment"),
    [(False, {}), (False, {"FORCE_COLOR": "1"}), (True, {"TERM": "dumb"}), (True, {"JPY_PARENT_PID": "1"})],
    ids=["a log", "a log in colour", "a dumb terminal", "a notebook's shell command"],
)
def test_anything_else_gets_plain_lines(on_terminal, environment):
    (line,) = shown(on_terminal, **environment).splitlines()
    assert line.startswith("Work  100%  step 100  0:00:")


def test_a_line_goes_above_another_consoles_bar_and_not_past_it(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    theirs = Console(file=io.StringIO(), force_terminal=True)
    with Live("their bar", console=theirs):
        say("[bold]Step 3 is skipped.")
    assert "[bold]Step 3 is skipped.\n" in theirs.file.getvalue()
    assert capsys.readouterr().err == ""
