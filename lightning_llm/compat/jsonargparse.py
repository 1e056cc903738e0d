"""What the command line needs of jsonargparse beyond its public interface."""

from argparse import Action, ArgumentParser
from functools import reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

__all__ = ["Unpack", "actions_of", "keep_whole_numbers", "options_of"]

if TYPE_CHECKING:
    from typing import Unpack
else:

    class Unpack:
        """`typing.Unpack` for editors and type checkers, and `Any` at run time.

        Given the real one, jsonargparse reads the options from the TypedDict, which has no defaults and no docstrings.
        Given `Any`, it follows `**kwargs` into `super().__init__`, and finds both.
        """

        def __class_getitem__(cls, options):
            return Any


def actions_of(parser: ArgumentParser) -> list[Action]:
    return parser._actions


def keep_whole_numbers(parser: ArgumentParser) -> None:
    """Make an option that takes an int or a float try the int first: to a Trainer, 1 is a batch and 1.0 an epoch.

    jsonargparse tries a union's types in order, and `typing` caches a union in the order of whoever wrote it first.
    """
    for action in parser._actions:
        hint = getattr(action, "_typehint", None)
        if get_origin(hint) in (Union, UnionType) and int in (kinds := get_args(hint)) and float in kinds:
            vars(action)["_typehint"] = reduce(or_, kinds, int)


def options_of(parser: ArgumentParser) -> dict[str, Any]:
    """Each option's type by its name. A group of options, such as `trainer`, is a mapping of the same kind."""
    options: dict[str, Any] = {}
    for action in (action for action in parser._actions if action.dest.rpartition(".")[2] != "help"):
        group, _, name = action.dest.rpartition(".")
        if group and not isinstance(options.get(group), dict):
            options[group] = {}
        (options[group] if group else options)[name] = getattr(action, "_typehint", Any)
    return options
