"""One sentence for a command that jsonargparse has refused, whose own report lists every type that a value is not.

The configs and flags are gone through again, beside the options of the classes that they name. jsonargparse still
judges each value, one at a time.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from lightning_llm.cli import given as reading
from lightning_llm.cli.spelling import class_hint, require_option, require_spec
from lightning_llm.compat.jsonargparse import options_of
from lightning_llm.errors import UserError, one_line, suggestion

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def explain(error: ArgumentError, parser: ArgumentParser, arguments: Sequence[str], required: Sequence[str]) -> str:
    """The first wrong name or value in `arguments` and their configs, or else jsonargparse's innermost complaint."""
    checker, options = _Checker(), options_of(parser)
    try:
        with suppress(OSError):
            for given in reading.settings_in(arguments):
                if isinstance(given, str):
                    hint = f" Did you mean --config {given}?" * Path(given).is_file()
                    raise UserError(f"{given} follows no option.{hint}")
                checker.check_options("", given, options)
            if missing := " or ".join(section for section in required if section not in checker.places):
                return f"There is no {missing} section. Give --config FILE; `lightning-llm init DIR` writes some."
    except UserError as mistake:
        return str(mistake)
    cause: BaseException = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    return one_line(cause)


class _Checker:
    """Raises at the first mistake under a dotted `place`. A class that a config names holds for the flags after it."""

    def __init__(self) -> None:
        self.places: set[str] = set()
        self._classes: dict[str, Any] = {}

    def check_options(self, place: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        for name, value in reading.nested(given):
            if name in options:
                self._check_value(f"{place}.{name}" if place else name, value, options[name])
            else:
                require_option(place, name, options)

    def _check_value(self, place: str, value: Any, hint: Any) -> None:
        """`hint` is a type, or the options of a group such as `trainer`."""
        self.places.add(place)
        loaded = reading.loaded(value)
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        lists = [get_args(kind)[0] for kind in kinds if get_origin(kind) is list]
        bases = [kind for kind in kinds if isinstance(kind, type) and kind.__module__ not in sys.stdlib_module_names]
        if isinstance(hint, dict):
            self.check_options(place, loaded if isinstance(loaded, dict) else {}, hint)
        elif lists and isinstance(loaded, list):
            for item in loaded:
                self._check_value(place, item, lists[0])
        elif bases and type(loaded) in {dict, str} - {get_origin(kind) or kind for kind in kinds}:
            self._check_class(place, loaded, bases[0])
        elif not _is_accepted(value, hint):
            _refuse_value(place, loaded, kinds)

    def _check_class(self, place: str, given: Any, base: type) -> None:
        spec = dict(reading.nested(given)) if isinstance(given, dict) else {"class_path": given}
        require_spec(place, spec)
        if (path := spec.get("class_path")) and not Path(str(path)).is_file():
            self._classes[place] = _import_class(place, str(path), base)
        chosen = self._classes.get(place, base if is_dataclass(base) else None)
        arguments = spec.get("init_args", {key: spec[key] for key in spec if key not in reading.SPEC_KEYS})
        if isinstance(chosen, type) and isinstance(arguments, dict):
            (parser := ArgumentParser()).add_class_arguments(chosen, fail_untyped=False)
            self.check_options(place, arguments, options_of(parser))


def _import_class(place: str, path: str, base: type) -> Any:
    """jsonargparse also takes the bare name of a subclass."""
    try:
        return {each.__name__: each for each in _family(base)}.get(path) or resolve_name(path)
    except UserError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{place}: class_path {path} cannot be used: {error}.{class_hint(place, path)}") from error


def _refuse_value(place: str, value: Any, kinds: Sequence[Any]) -> None:
    choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    wanted = [f"one of {', '.join(choices)}"] if choices else []
    wanted += [words for kind, words in _KINDS.items() if kind in {get_origin(each) or each for each in kinds}]
    # YAML takes 1e3 for a float.
    is_whole = int in kinds and isinstance(value, float) and value.is_integer()
    hint = f" Write {value:.0f}." if is_whole else suggestion(str(value), choices)
    if wanted:
        raise UserError(f"{place} is {str(value)[:200]}, but it must be {' or '.join(wanted)}.{hint}")


def _is_accepted(value: Any, hint: Any) -> bool:
    (parser := ArgumentParser(exit_on_error=False)).add_argument("--value", type=hint)
    with suppress(ArgumentError):
        parser.parse_object({"value": value})
        return True
    return False


def _family(base: type[Any]) -> list[type]:
    """A class, and all its subclasses that have been imported."""
    return [base, *(each for child in base.__subclasses__() for each in _family(child))]
