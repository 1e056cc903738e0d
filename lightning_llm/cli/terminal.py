"""What the commands print besides their results."""

import logging
import sys
import time
import warnings
from typing import NoReturn

from lightning_llm.console import console, is_first_rank, printable, say

# Advice from libraries that does not apply here, or that a user can do nothing about.
_NOISE = (
    r".*LeafSpec.*is deprecated",
    r".*args parameter is intended to run from within Python",
    r".*does not have many workers",
    r".*`srun` command is available on your system",
)
_NOISY_LINES = ("💡 Tip", "GPU available", "TPU available", "Seed set to", "No training batches", "Restor")


def fail(message: str) -> NoReturn:
    """One message, and no traceback."""
    if not is_first_rank():
        # Ranks mostly meet the same fault. The first then ends the job before the others repeat its message.
        time.sleep(10)
    console.print(f"Error: {printable(message)}", soft_wrap=True)
    sys.exit(1)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not any(noise in record.getMessage() for noise in _NOISY_LINES):
            say(record.getMessage())


def tidy_output() -> None:
    """Send log lines through our console, where they do not break the progress bar. Call it after the imports."""
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    for name in ("lightning_llm", "lightning", "lightning.pytorch", "lightning.fabric"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Say()], False
        logger.setLevel(logging.INFO)
    if "transformers" in sys.modules and not console.is_terminal:
        sys.modules["transformers"].utils.logging.disable_progress_bar()
