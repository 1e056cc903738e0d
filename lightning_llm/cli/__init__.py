"""The `lightning-llm` command. This file imports nothing heavy, so that `--help` answers at once."""

import argparse
import errno
import io
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from importlib import import_module
from importlib.metadata import version

from lightning_llm.errors import UserError, suggestion

COMMANDS = {
    "fit": ("run", "Start a run, or resume it."),
    "validate": ("run", "Compute a run's validation metrics."),
    "test": ("run", "Compute a run's test metrics."),
    "init": ("init", "Write the shipped configs into a folder, and one for your own data and model."),
    "inspect": ("inspect", "Read a config's data, and show what training would get."),
    "estimate": ("estimate", "Say how long a run is, how much memory it needs, and whether it fits a GPU."),
    "tokenizer": ("tokenizer", "Train a byte-level BPE on a sample of a config's data."),
    "prepare": ("prepare", "Fill the cache ahead of a run."),
    "score": ("score", "Give each record's loss under a run's model, and show the worst."),
    "evaluate": ("evaluate", "Run lm_eval's benchmarks on runs or exports, side by side."),
    "export": ("export", "Turn a run or a checkpoint into a transformers folder."),
    "generate": ("generate", "Chat with an exported model, or have it continue a prompt."),
    "transcribe": ("transcribe", "Turn speech into text with an exported recogniser."),
    "plot": ("plot", "Draw the curves of one or more runs, or write a page about them."),
}
_READS_CONFIGS = ("run", "inspect", "estimate", "tokenizer", "prepare")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="lightning-llm",
        description="Train language and speech models straight from raw files.",
        epilog="lightning-llm COMMAND --help lists a command's options.",
    )
    # Only an installed package has a version, and `python -m lightning_llm` also runs from a bare checkout.
    asks_version = any(argument.startswith("--v") for argument in arguments[:1])
    parser.add_argument("--version", action="version", version=version("lightning-llm") if asks_version else "")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        parser.error(f"there is no command {arguments[0]}.{suggestion(arguments[0], COMMANDS)} See --help.")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    module, summary = COMMANDS[command]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack a character of the data.
        sys.stdout.reconfigure(errors="backslashreplace")
    _run(module, command, summary, arguments[1:])


def _run(module: str, command: str, summary: str, arguments: Sequence[str]) -> None:
    from lightning_llm.cli.terminal import fail, loading_libraries
    from lightning_llm.runtime.callbacks.signals import SignalWatch

    try:
        # The imports take long enough for a scheduler's notice to arrive, so the watch comes first.
        with closing(SignalWatch()) if command == "fit" else nullcontext():
            if module in _READS_CONFIGS:
                _check_spelling(arguments, has_own_options=module != "run")
            with loading_libraries():
                loaded = import_module(f"{__name__}.{module}")
            loaded.main(command, summary, arguments)
    except UserError as error:
        fail(str(error))
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        fail(f"{error.filename or 'A file'} cannot be used: {error.strerror}.")
    except KeyboardInterrupt:
        sys.exit(130)


def _check_spelling(arguments: Sequence[str], has_own_options: bool) -> None:
    from lightning_llm.cli.spelling import check_spelling
    from lightning_llm.data.secrets import redact

    try:
        check_spelling(arguments, has_own_options)
    except UserError as error:
        raise UserError(redact(str(error))) from None
