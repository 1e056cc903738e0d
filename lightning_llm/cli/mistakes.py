"""From jsonargparse's report, which lists every type that a value failed to be, to one sentence."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from lightning import LightningDataModule, LightningModule, Trainer

import lightning_llm
from lightning_llm.errors import UserError, suggestion

_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "dict": "a mapping"}
_MARK = "\x1f"


class Mistake(UserError):
    """The parser of an outer class gets only the text of an inner one's error, so marks set ours apart in it."""

    def __init__(self, place: str, sentence: str) -> None:
        super().__init__(_MARK.join(["", place, sentence, ""]))
        self.plain = UserError(place + sentence if place else sentence.removeprefix(": "))


def explain(report: str, options: Collection[str]) -> Mistake:
    """`options` are those of the parser that gave `report`, as dotted names."""
    keys = re.findall(r'Parser key "([^"]+)"', report)
    if len(parts := report.split(_MARK)) > 3:
        return Mistake(".".join(filter(None, [*keys[:1], parts[1]])), parts[2])
    report = re.sub(r'Parser key "[^"]+":', "", report)
    place = ".".join(key for key in keys if key != "config")
    if unknown := _unknown_option(report, options):
        return Mistake(*unknown)
    return Mistake(place, _bad_class(report) or _stray_key(report) or _bad_value(report) or f": {_other(report)}")


def task_classes(section: str) -> list[str]:
    """What can be the `class_path` of `model` or of `data`."""
    names = (name for name in lightning_llm.__all__ if name.endswith("Module") and not name.startswith("Task"))
    return [f"lightning_llm.{name}" for name in names if name.endswith("DataModule") == (section == "data")]


def _unknown_option(report: str, options: Collection[str]) -> tuple[str, str] | None:
    patterns = (
        r"Option '([^']+)' is not accepted",
        r"Group '([^']+)' does not accept option '([^']+)'",
        r"[Uu]nrecognized arguments: --([^\s=]+)",
    )
    if not (found := next(filter(None, (re.search(pattern, report) for pattern in patterns)), None)):
        return None
    parts = ".".join(found.groups()).split(".")
    known = [option.split(".") for option in options]
    # Of a dotted name, the first part that is not known.
    for depth in range(len(parts)):
        above, name = parts[:depth], parts[depth]
        beside = {option[depth] for option in known if option[:depth] == above and len(option) > depth}
        if name not in beside:
            break
    # A section that has most of the options beside it is the one that it stands in already.
    others = ((section, names) for section, names in _sections() if len(beside & names) < len(beside) / 2)
    home = next((section for section, names in others if name in names), None)
    hint = f" It belongs under {home}." if home else suggestion(name, [*beside, "init_args"])
    return ".".join(above), f": there is no option {name}.{hint}"


def _sections() -> Iterator[tuple[str, set[str]]]:
    for section, base in (("trainer", Trainer), ("data", LightningDataModule), ("model", LightningModule)):
        classes: list[type] = [base]
        for each in classes:
            classes += each.__subclasses__()
        yield section, {name for each in classes for name in inspect.signature(each).parameters}


def _bad_class(report: str) -> str | None:
    if extra := re.search(r'\w[\w ]* needs .* pip install "[^"]+"', report):
        return f": {extra[0]}"
    if not (found := re.search(r"Problem with given class_path '([^']*)':\s*(.*)", report)):
        return None
    ours = {path.rpartition(".")[2]: path for path in task_classes("model") + task_classes("data")}
    hint = re.sub(r"\w+(?=\?)", lambda name: ours[name[0]], suggestion(found[1].rpartition(".")[2], ours))
    return f": class_path {found[1]} cannot be used: {found[2].rstrip('.')}.{hint}"


def _stray_key(report: str) -> str | None:
    for text in re.findall(r"Given value: ([{\[].*)", report) if "Not a valid subclass" in report else ():
        with suppress(ValueError, SyntaxError):
            given = ast.literal_eval(text)
            for spec in given if isinstance(given, list) else [given]:
                for key in (key for key in spec if key not in _SPEC_KEYS) if isinstance(spec, dict) else ():
                    hint = suggestion(str(key), _SPEC_KEYS) or " A class's options go under its init_args."
                    return f" takes class_path and init_args, but has {key}.{hint}"
    return None


def _bad_value(report: str) -> str | None:
    given = re.search(r"(?:Got|Given) value: (.*)", report)
    choices = [each.strip("' ") for text in re.findall(r"Literal\[(.*?)\]", report) for each in text.split(",")]
    kinds = [_KINDS[name] for name in re.findall(r"Expected a <class '(\w+)'>", report) if name in _KINDS]
    if not given or not (choices or kinds):
        return None
    value = given[1][:200]
    if choices:
        return f" is {value}, but it must be one of {', '.join(dict.fromkeys(choices))}.{suggestion(value, choices)}"
    hint = ""
    with suppress(ValueError):
        # YAML takes 1e3 for a float.
        hint = f" Write {float(value):.0f}." if _KINDS["int"] in kinds and float(value).is_integer() else ""
    return f" is {value}, but it must be {' or '.join(dict.fromkeys(kinds))}.{hint}"


def _other(report: str) -> str:
    if report.startswith("the following arguments are required") and re.search(r"\b(model|data)\b", report):
        section = " or ".join(re.findall(r"\b(model|data)\b", report))
        return f"There is no {section} section. Give --config FILE; `lightning-llm init DIR` writes some to start from."
    if file := re.fullmatch(r"unrecognized arguments: (\S+\.(ya?ml|json))", report):
        return f"{file[1]} follows no option. Did you mean --config {file[1]}?"
    if report.strip().startswith("Unexpected config"):
        return "A config must hold sections such as model, data and trainer, and this one does not."
    noise = r"(- )?(Does not validate|Expected a <class 'NoneType'>)|Subtypes:|Errors:|Given value|$"
    lines = [line.strip() for line in report.splitlines() if not re.match(noise, line.strip())]
    return "; ".join(dict.fromkeys(line.removeprefix("- ")[:300] for line in lines))
