"""What the commands share: their start, their device, and what they print besides their results."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import NoReturn

from lightning_llm.console import can_redraw, console, is_first_rank, printable, say
from lightning_llm.errors import UserError

# Advice from libraries that does not apply here, or that a user can do nothing about.
_NOISE = (
    r".*LeafSpec.*is deprecated",
    r".*does not have many workers",
    r".*`srun` command is available on your system",
)
_NOISY_LINES = (
    "💡 Tip",
    "GPU available",
    "TPU available",
    "Seed set to",
    "No training batches",
    "Restor",
    "fit` stopped",
)
_LOADING = "Loading PyTorch and transformers ..."


def fail(message: str) -> NoReturn:
    """End the command with one message, and no traceback."""
    if not is_first_rank():
        # Ranks mostly meet the same fault. The first then ends the job before the others repeat its message.
        time.sleep(10)
    console.print(f"Error: {printable(message)}", soft_wrap=True)
    sys.exit(1)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """Say on a terminal that a command's imports are under way, and afterwards quieten the libraries."""
    # No bar: it would stand in for standard error, and the libraries' log handlers would keep the stand-in.
    if shown := is_first_rank() and can_redraw():
        print(_LOADING, end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print(" " * len(_LOADING), end="\r", file=sys.stderr, flush=True)
    _quieten()


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not any(noise in record.getMessage() for noise in _NOISY_LINES):
            say(record.getMessage())


def _quieten() -> None:
    """Log lines and warnings go through our console, where they do not break the progress bar."""
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    # The line of a library that raised it means nothing to the user of a command.
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
    for name in ("lightning_llm", "lightning", "lightning.pytorch", "lightning.fabric"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Say()], False
        logger.setLevel(logging.INFO)
    if "transformers" in sys.modules and not can_redraw():
        sys.modules["transformers"].utils.logging.disable_progress_bar()


def usable_device(name: str | None) -> str:
    """The device of this name, by default a GPU if there is one. It is tried here, before a model is loaded."""
    import torch

    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(f"device {name} cannot be used: {cause}. Give one such as cpu or cuda:0.") from error
    return name


def clean_json_output(arguments: Sequence[str]) -> AbstractContextManager[object]:
    """With `--json`, prints go to stderr: DeepSpeed prints as it is imported, and so may a user's task or transform."""
    return redirect_stdout(sys.stderr if "--json" in arguments else sys.stdout)
