"""What MkDocs adds to the pages: the two from the repository's root, and each command's options."""

import argparse
import re
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import jsonargparse
from mkdocs.structure.files import File, Files

from lightning_llm.cli import COMMANDS

_ROOT = Path(__file__).parents[1]
_FROM_THE_ROOT = ("CHANGELOG.md", "CONTRIBUTING.md")
_OF_A_CONFIG = re.compile(r"(trainer|model|data)\.|.*(help|print_config)\Z")


class _Parsing(Exception):
    """Carries a command's parser out of its `main`."""


def on_files(files: Files, config: Any) -> Files:
    for name in _FROM_THE_ROOT:
        files.append(File.generated(config, name, content=(_ROOT / name).read_text().replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for name in _FROM_THE_ROOT:
        markdown = markdown.replace(f"](../{name}", f"]({name}")
    before, marker, after = markdown.partition("<!-- commands -->")
    return before + "\n".join(map(_section, COMMANDS)) + after if marker else markdown


def parser_of(command: str) -> Any:
    def stop(parser: Any, *_: Any, **__: Any) -> None:
        raise _Parsing(parser)

    module, summary = COMMANDS[command]
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(jsonargparse.ArgumentParser, "parse_args", stop),
    ):
        try:
            import_module(f"lightning_llm.cli.{module}").main(command, summary, [])
        except _Parsing as parsing:
            return parsing.args[0]
    raise RuntimeError(f"{command} parses no arguments")


def _section(command: str) -> str:
    """The options that all commands with a config share are listed under `fit` alone."""
    actions = parser_of(command)._actions
    has_config, shared = any(action.dest == "config" for action in actions), []
    if has_config:
        shared = ["trainer", "model", "data"] if command == "fit" else [each.dest for each in parser_of("fit")._actions]
    rows = [_row(each, has_config) for each in actions if not _OF_A_CONFIG.match(each.dest) and each.dest not in shared]
    summary = COMMANDS[command][1] + " It takes the options of [`fit`](#fit)." * (has_config and command != "fit")
    return "\n".join(
        [f"## {command}", "", summary, "", *(["| Option | Meaning |", "|---|---|", *rows] if rows else []), ""]
    )


def _row(action: argparse.Action, has_config: bool) -> str:
    names = [flag for flag in action.option_strings if ":" not in flag] or [str(action.metavar)]
    text = " ".join(str(action.help).replace("%(default)s", str(action.default)).split())
    if action.choices:
        text = f"One of {', '.join(action.choices)}. {text}"
    # The number of processes follows the machine.
    if has_config and action.default not in (None, False) and "Default" not in text and action.dest != "processes":
        text += f" Default: {action.default}."
    return f"| {', '.join(f'`{name}`' for name in names)} | {escape(text, quote=False)} |"
