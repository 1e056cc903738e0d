"""What the command line needs of jsonargparse beyond its public interface."""

from argparse import Action, ArgumentParser
from typing import TYPE_CHECKING, Any

__all__ = ["Unpack", "actions_of", "options_of"]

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


def options_of(parser: ArgumentParser) -> dict[str, Any]:
    """Each option's type by its name. A group of options, such as `trainer`, is a mapping of the same kind."""
    options: dict[str, Any] = {}
    for action in (action for action in parser._actions if action.dest.rpartition(".")[2] != "help"):
        group, _, name = action.dest.rpartition(".")
        if group and not isinstance(options.get(group), dict):
            options[group] = {}
        (options[group] if group else options)[name] = getattr(action, "_typehint", Any)
    return options
