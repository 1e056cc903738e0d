"""Refuse a misspelt name in a command before PyTorch is imported, which takes seconds.

This knows our own classes and the Trainer. Whatever it does not know it leaves to the parser, and to `mistakes`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import lightning_llm
from lightning_llm.cli.given import SPEC_KEYS, loaded, nested, settings_in
from lightning_llm.cli.signatures import Options, public_options, task_classes, trainer_options
from lightning_llm.errors import UserError, suggestion

_SECTIONS = ("trainer", "data", "model")
_INPUTS = ("train", "val", "test", "predict", "decontaminate")
_OF_ALL_COMMANDS = ("seed_everything", "ckpt_path", "config", *_SECTIONS)


def check_spelling(arguments: Sequence[str], has_own_options: bool) -> None:
    """For a command that `has_own_options`, only the names of sections are known at the top level."""
    if any(each == "-h" or each.partition("=")[0].endswith(("help", "print_config")) for each in arguments):
        return
    known, classes = (*_OF_ALL_COMMANDS, *public_options("RunFolder")), dict[str, Options]()
    with suppress(OSError):
        for given in (each for each in settings_in(arguments) if not isinstance(each, str)):
            for name, value in nested(given):
                if isinstance(value, dict) or not has_own_options:
                    require_option("", name, known)
                if name == "trainer" and isinstance(settings := loaded(value), dict):
                    _check_options(name, settings, trainer_options())
                elif name in ("model", "data"):
                    _check_task(name, loaded(value), classes)


def require_option(place: str, name: str, options: Collection[str]) -> None:
    if name.rstrip("+").partition(":")[0] not in (*options, "help", "$schema"):
        sentence = f"there is no option {name}.{_way_out(place, name, options)}"
        raise UserError(f"{place}: {sentence}" if place else sentence)


def require_spec(place: str, spec: Mapping[str, Any]) -> None:
    for key in spec.keys() - SPEC_KEYS if "class_path" in spec else ():
        hint = suggestion(str(key), SPEC_KEYS) or " A class's options go under its init_args."
        raise UserError(f"{place} takes class_path and init_args, but has {key}.{hint}")


def class_hint(place: str, path: str) -> str:
    ours = [each.rpartition(".")[2] for each in task_classes(place)] if place in ("model", "data") else []
    return suggestion(path.rpartition(".")[2], ours).replace("mean ", "mean lightning_llm.")


def _check_task(section: str, given: Any, classes: dict[str, Options]) -> None:
    """A class that is named here holds for the configs and flags after it."""
    spec = dict(nested(given)) if isinstance(given, dict) else {"class_path": given}
    require_spec(section, spec)
    if "class_path" in spec:
        classes.pop(section, None)
        package, _, name = (path := str(spec["class_path"])).rpartition(".")
        if path in task_classes(section):
            classes[section] = public_options(name)
        elif package == "lightning_llm" and name not in dir(lightning_llm):
            raise UserError(f"{section}: lightning_llm has no class {name}.{class_hint(section, path)}")
    arguments = loaded(spec.get("init_args", {key: spec[key] for key in spec if key not in SPEC_KEYS}))
    if section in classes and isinstance(arguments, dict):
        _check_options(section, arguments, classes[section])


def _check_options(place: str, given: Mapping[str, Any], options: Options) -> None:
    for name, value in nested(given):
        require_option(place, name, options)
        choices, value = options.get(name, ()), loaded(value)
        if choices and isinstance(value, str) and value not in choices:
            wanted = f"one of {', '.join(choices)}.{suggestion(value, choices)}"
            raise UserError(f"{place}.{name} is {value[:200]}, but it must be {wanted}")
        for source in (value if isinstance(value, list) else [value]) if place == "data" and name in _INPUTS else ():
            if isinstance(source, dict) and "path" in source:
                _check_options(f"data.{name}", source, public_options("Source"))


def _way_out(place: str, name: str, options: Collection[str]) -> str:
    """The other section that has an option of this name, or else the nearest name here."""
    for section in (section for section in _SECTIONS if section != place.partition(".")[0]):
        classes = (public_options(path.rpartition(".")[2]) for path in task_classes(section))
        if name in trainer_options() if section == "trainer" else any(name in each for each in classes):
            return f" It belongs under {section}."
    return suggestion(name, [*options, "init_args"])
