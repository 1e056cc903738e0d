"""The one error that stands for a user's mistake, and the checks that many places share."""

import difflib
import math
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, get_args


class UserError(ValueError):
    """A wrong setting or bad input. The message names the place, the cause and the way out.

    The command line prints it without a traceback.
    """


def require_positive(**settings: float | None) -> None:
    """Refuse, by name, a setting that is given and not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise UserError(f"{name} is {value}, but it must be above zero.")


def require_not_negative(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < math.inf:
            raise UserError(f"{name} is {value}, but it must be zero or above.")


def require_share(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value <= 1:
            raise UserError(f"{name} is {value}, but it must be a share from 0 to 1.")


def require_choice(choices: Any, **settings: object) -> None:
    """Refuse, by name, a setting that is none of the values of the `Literal` type `choices`."""
    for name, value in settings.items():
        if value not in (known := get_args(choices)):
            raise UserError(f'{name} "{value}" is not one of {", ".join(known)}.{suggestion(str(value), known)}')


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that only `purpose` needs, and that the package's `extra` installs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        cause = "" if (error.name or package).partition(".")[0] == package else f", which fails to load ({error})"
        raise UserError(
            f'{purpose} needs {package}{cause}. Install the extra: pip install "lightning-llm[{extra}]"'
        ) from error


def import_function(option: str, given: str | Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, given as itself or by its import path."""
    found: Any = given
    if isinstance(given, str):
        # An installed command, unlike `python`, does not look in the working folder.
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        try:
            found = pkgutil.resolve_name(given)
        except Exception as error:  # Importing runs the user's code.
            raise UserError(
                f'{option}: "{given}" cannot be imported ({type(error).__name__}: {error}). '
                "Give an import path, such as my_code.my_function for a function in my_code.py."
            ) from error
    if not callable(found) or isinstance(found, type):
        name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        raise UserError(f"{option}: {name} is not a function.")
    function: Callable[..., Any] = found
    return function


def require_readable_version(what: object, found: object, newest: int) -> None:
    """Refuse something stored whose format is newer than the `newest` that this code reads."""
    if not isinstance(found, int) or found > newest:
        raise UserError(
            f"{what} has format version {found}, and this lightning_llm reads up to {newest}. Upgrade lightning_llm."
        )


def one_line(error: BaseException, longest: int = 400) -> str:
    """A library's error as the cause inside a message of ours."""
    return " ".join(str(error).split())[:longest] or type(error).__name__
