"""The public signatures and flags, against which the manual's tables and commands are checked."""

import inspect

import lightning_llm
from docs.hooks import parser_of
from lightning_llm.cli import COMMANDS

REQUIRED = "required"


def current():
    """For each callable and each command, how each of its arguments is given and its default."""
    found = {}
    for name in lightning_llm.__all__:
        found |= _callables(name, getattr(lightning_llm, name))
    return found | {f"lightning-llm {command}": _flags(command) for command in COMMANDS}


def _callables(name, public):
    if not inspect.isclass(public):
        return {name: _parameters(public, 0)}
    ours = [base for base in public.__mro__ if base.__module__.startswith("lightning_llm")]
    # Hooks belong to Lightning's interface, whichever of them a class happens to override.
    theirs = {member for base in public.__mro__ if base not in ours for member in vars(base)}
    members = {member for base in ours for member in vars(base) if member[0] != "_"} - theirs
    # Only a task of one's own is defined by these.
    members -= set() if name == "TaskDataModule" else {"encode", "collate"}
    found = {name: _constructor(ours)}
    for member in sorted(members):
        value = inspect.getattr_static(public, member)
        if inspect.isfunction(value):
            found[f"{name}.{member}"] = _parameters(value, 1)
        elif member not in found[name] or member == "tokenizer":
            found[f"{name}.{member}"] = {}
    return found


def _constructor(bases):
    """With the keywords that `**kwargs` passes on to a base."""
    found = {}
    for number, init in enumerate(vars(base)["__init__"] for base in bases if "__init__" in vars(base)):
        found |= {name: way for name, way in _parameters(init, 1, by_position=number == 0).items() if name not in found}
        if inspect.getfullargspec(init).varkw != "kwargs":
            break
    return found


def _parameters(function, skipped, by_position=True):
    found = {}
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[skipped:]):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            way = f"position {position}" if by_position and parameter.kind != parameter.KEYWORD_ONLY else "keyword"
            default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
            found[parameter.name] = f"{way}, {default}"
    return found


def _flags(command):
    actions = parser_of(command)._actions
    positional = [action for action in actions if not action.option_strings]
    found = {f"#{n}": f"takes {action.nargs or 1}, {_default(action)}" for n, action in enumerate(positional, 1)}
    for action in actions:
        # The Trainer's flags are Lightning's, and those for help or with a colon are the parser's.
        if not action.dest.startswith("trainer.") and not action.dest.endswith(("help", "print_config")):
            count = 1 if action.nargs is None else action.nargs
            flags = [flag for flag in action.option_strings if ":" not in flag]
            found |= dict.fromkeys(flags, f"takes {count}, {_default(action)}")
    return found


def _default(action):
    if action.required:
        return REQUIRED
    # These follow the machine, and the scheduler's environment.
    return "varies" if action.dest in ("processes", "part", "parts") else repr(action.default)
