"""What the command line needs of jsonargparse beyond its public interface."""

from typing import TYPE_CHECKING, Any

__all__ = ["Unpack"]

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
