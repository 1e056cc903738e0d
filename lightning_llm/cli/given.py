"""A command's configs and flags as plain mappings, read without PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from lightning_llm.data.formats import read_text
from lightning_llm.errors import UserError

SPEC_KEYS = ("class_path", "init_args", "dict_kwargs", "prior_init_args")


def settings_in(arguments: Sequence[str]) -> Iterator[Mapping[str, Any] | str]:
    """Each config's content, each flag as a mapping of one entry, and as it is each word that follows no flag."""
    rest = list(arguments)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("-"):
            yield flag
            continue
        if not has_value and rest and rest[0] != "-c" and not rest[0].startswith("--"):
            value = rest.pop(0)
        yield _read_config(Path(value)) if flag in ("-c", "--config") else {flag.lstrip("-"): value}


def nested(given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The entries, with `{"a.b": 1}` read as `{"a": {"b": 1}}`."""
    for key, value in given.items():
        name, _, rest = str(key).partition(".")
        yield name, {rest: value} if rest else value


def loaded(value: Any) -> Any:
    """A flag's text is YAML too."""
    with suppress(yaml.YAMLError):
        return get_loader("yaml")(value) if isinstance(value, str) else value
    return value


def _read_config(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(path)
    try:
        content = get_loader("yaml")(read_text(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as model, data and trainer, but does not.")
    return content
