"""One sentence for a command that jsonargparse has refused, whose own report lists every type that a value is not.

The configs and flags are gone through again, beside the options of the classes that they name. jsonargparse still
judges each value, one at a time.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser, get_loader
from lightning import LightningDataModule, LightningModule, Trainer

import lightning_llm
from lightning_llm.compat.jsonargparse import options_of
from lightning_llm.data.formats import read_text
from lightning_llm.errors import UserError, one_line, suggestion

_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs", "prior_init_args")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
_SECTIONS = {"trainer": Trainer, "data": LightningDataModule, "model": LightningModule}


def explain(error: ArgumentError, parser: ArgumentParser, arguments: Sequence[str], required: Sequence[str]) -> str:
    """The first wrong name or value in `arguments` and their configs, or else jsonargparse's innermost complaint."""
    checker, options = _Checker(), options_of(parser)
    try:
        with suppress(OSError):
            for given in _settings_in(arguments):
                checker.check_options("", given, options)
            if missing := " or ".join(section for section in required if section not in checker.places):
                return f"There is no {missing} section. Give --config FILE; `lightning-llm init DIR` writes some."
    except UserError as mistake:
        return str(mistake)
    cause: BaseException = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    return one_line(cause)


def task_classes(section: str) -> list[str]:
    """What can be the `class_path` of `model` or of `data`."""
    names = (name for name in dir(lightning_llm) if name.endswith("Module") and not name.startswith("Task"))
    return [f"lightning_llm.{name}" for name in names if name.endswith("DataModule") == (section == "data")]


def _settings_in(arguments: Sequence[str]) -> Iterator[Mapping[str, Any]]:
    """Each config's content, and each flag as a mapping of one entry."""
    rest = list(arguments)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("-"):
            raise UserError(f"{flag} follows no option." + f" Did you mean --config {flag}?" * Path(flag).is_file())
        if not has_value and rest and rest[0] != "-c" and not rest[0].startswith("--"):
            value = rest.pop(0)
        yield _read_config(Path(value)) if flag in ("-c", "--config") else {flag.lstrip("-"): value}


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


class _Checker:
    """Raises at the first mistake under a dotted `place`. A class that a config names holds for the flags after it."""

    def __init__(self) -> None:
        self.places: set[str] = set()
        self._classes: dict[str, Any] = {}

    def check_options(self, place: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        for name, value in _nested(given):
            if name in options:
                self._check_value(f"{place}.{name}" if place else name, value, options[name])
            elif name.rstrip("+").partition(":")[0] not in (*options, "help", "$schema"):
                sentence = f"there is no option {name}.{_way_out(place, name, options)}"
                raise UserError(f"{place}: {sentence}" if place else sentence)

    def _check_value(self, place: str, value: Any, hint: Any) -> None:
        """`hint` is a type, or the options of a group such as `trainer`."""
        self.places.add(place)
        loaded = _loaded(value)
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
        spec = dict(_nested(given)) if isinstance(given, dict) else {"class_path": given}
        for key in spec.keys() - _SPEC_KEYS if "class_path" in spec else ():
            hint = suggestion(str(key), _SPEC_KEYS) or " A class's options go under its init_args."
            raise UserError(f"{place} takes class_path and init_args, but has {key}.{hint}")
        if (path := spec.get("class_path")) and not Path(str(path)).is_file():
            self._classes[place] = _import_class(place, str(path), base)
        chosen = self._classes.get(place, base if is_dataclass(base) else None)
        arguments = spec.get("init_args", {key: spec[key] for key in spec if key not in _SPEC_KEYS})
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
        ours = [each.rpartition(".")[2] for each in task_classes(place)] if place in ("model", "data") else []
        hint = suggestion(path.rpartition(".")[2], ours).replace("mean ", "mean lightning_llm.")
        raise UserError(f"{place}: class_path {path} cannot be used: {error}.{hint}") from error


def _way_out(place: str, name: str, options: Mapping[str, Any]) -> str:
    """The other section that has an option of this name, or else the nearest name here."""
    for section in (section for section in _SECTIONS if section != place.partition(".")[0]):
        if any(name in inspect.signature(each).parameters for each in _family(_SECTIONS[section])):
            return f" It belongs under {section}."
    return suggestion(name, [*options, "init_args"])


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


def _nested(given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The entries, with `{"a.b": 1}` read as `{"a": {"b": 1}}`."""
    for key, value in given.items():
        name, _, rest = str(key).partition(".")
        yield name, {rest: value} if rest else value


def _loaded(value: Any) -> Any:
    """A flag's text is YAML too."""
    with suppress(yaml.YAMLError):
        return get_loader("yaml")(value) if isinstance(value, str) else value
    return value


def _family(base: type[Any]) -> list[type]:
    """A class, and all its subclasses that have been imported."""
    return [base, *(each for child in base.__subclasses__() for each in _family(child))]
