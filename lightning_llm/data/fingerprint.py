"""A digest of all that a user's function can depend on: its code, and the code and values that this code names."""

import copyreg
import dis
import random
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial, partialmethod
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from lightning_llm.data.hashing import tokenizer_digest

_LIBRARIES = (Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")))
_READS_THE_WORLD = re.compile(r"(url)?open|(read|load)(_\w+|txt)?|from_(file|pretrained)|environ|getenv|eval|exec")
_NAMES_ANYTHING = {"getattr", "vars", "globals", "__dict__", "attrgetter"}

# `from random import choice` binds one of these. Their state is that of the process, and no part of the function.
_GLOBAL_GENERATORS = [getattr(module.random, "__self__", None) for module in (random, np.random)]


class Unknowable(Exception):
    """Says what the function does that no digest can stand for."""


def fingerprint(function: Callable[..., Any]) -> str:
    """The user's own code counts by its bytecode, so a comment changes nothing. A library counts by its version."""
    try:
        return _Walk(getattr(function, "__self__", None), function).digest_of(function)
    except RecursionError:
        raise Unknowable("uses a value that is nested too deeply") from None


class _Walk:
    """Of the method's object and of the user's modules, only the attributes that some code names are followed."""

    def __init__(self, owner: object, function: object) -> None:
        self._owner = owner
        named = type(owner) if owner is not None else function.func if isinstance(function, partial) else function
        self._package = str(getattr(named, "__module__", "")).partition(".")[0]
        self._hash = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] = set()
        self._namespaces: list[object] = [owner]

    def digest_of(self, method: object) -> str:
        self._add(method)
        followed: set[tuple[int, str]] = set()
        while waiting := sorted(set(self._named_attributes()) - followed):
            followed.update(waiting)
            for number, name in waiting:
                self._add(_attribute(self._namespaces[number], name))
        return self._hash.hexdigest()

    def _named_attributes(self) -> Iterator[tuple[int, str]]:
        for number, space in enumerate(self._namespaces):
            names = self._names | (self._own_attributes(space) if self._names & _NAMES_ANYTHING else set())
            yield from ((number, name) for name in names.intersection(dir(space)) if not name.startswith("__"))

    def _own_attributes(self, space: object) -> set[str]:
        """All but those that a library's base class keeps for itself."""
        own, theirs = set(getattr(space, "__dict__", ())), set[str]()
        for kind in type(space).__mro__:
            if self._is_own(kind.__module__):
                own.update(vars(kind))
            else:
                methods = (member for member in vars(kind).values() if isinstance(member, FunctionType))
                theirs.update(*(method.__code__.co_names for method in methods))
        return own - theirs

    def _add(self, value: Any) -> None:
        if value is None or type(value) in (str, bytes, int, float, bool, complex):
            self._hash.update(f"{value!a};".encode())
        elif value is not self._owner:
            # A tuple's or a code's identity is the compiler's choice. The value is kept so that no other gets its id.
            if id(value) in self._seen and not isinstance(value, tuple | frozenset | CodeType):
                self._add(self._seen[id(value)][0])
                return
            self._seen[id(value)] = len(self._seen), value
            self._hash.update(f"{type(value).__name__}(".encode())
            for part in self._parts(value):
                self._add(part)
            self._hash.update(b")")

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) is dict:
            return (part for item in value.items() for part in item)
        if isinstance(value, FunctionType | MethodType | CodeType | ModuleType | type):
            return self._parts_of_code(value)
        if isinstance(value, property | staticmethod | classmethod | cached_property | partialmethod):
            return [getattr(value, name, None) for name in ("fget", "__func__", "func", "args", "keywords")]
        if _is_a(value, "transformers", "PreTrainedTokenizerBase"):
            return tokenizer_digest(value), value.chat_template, value.truncation_side, value.model_max_length
        if _is_a(value, "torch", "Tensor"):
            content = value.detach().cpu().flatten().view(import_module("torch").uint8)
            return str(value.dtype), tuple(value.shape), content.numpy()
        if any(value is each for each in _GLOBAL_GENERATORS):
            return ()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, xxhash.xxh3_128_digest(value.tobytes())
        return [value.__wrapped__] if "__wrapped__" in getattr(value, "__dict__", ()) else _reduced(value)

    def _parts_of_code(self, value: FunctionType | MethodType | CodeType | ModuleType | type) -> Any:
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, CodeType):
            if reader := next(filter(_READS_THE_WORLD.fullmatch, value.co_names), None):
                raise Unknowable(f"reads from outside the program ({reader} in {value.co_name})")
            self._names.update(value.co_names)
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
        if isinstance(value, ModuleType):
            if not self._is_own(value.__name__):
                return _release_of(value.__name__)
            self._namespaces.append(value)
            return ()
        module = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else value.__module__
        if not self._is_own(module):
            return value.__qualname__, _release_of(module), vars(value).get("__wrapped__")
        if isinstance(value, type):
            members = vars(value).items()
            return value.__bases__, {name: each for name, each in members if not _is_bookkeeping(name, each)}
        return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), _used_by(value)

    def _is_own(self, module: str) -> bool:
        """The package of the function, or of the method's class, is the user's, also when it has been installed."""
        package = module.partition(".")[0]
        if package == self._package and package not in ("lightning_llm", *sys.stdlib_module_names):
            return True
        file = getattr(sys.modules.get(module), "__file__", None)
        is_library = file and ("site-packages" in file or any(map(Path(file).is_relative_to, _LIBRARIES)))
        return not (is_library or package in sys.stdlib_module_names)


def _is_a(value: object, package: str, name: str) -> bool:
    """Without importing the package, since no value can be of a class that has not been loaded."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _attribute(space: object, name: str) -> Any:
    """A property gives its value, so one that reads a file counts by what it read."""
    if isinstance(space, ModuleType):
        return name, getattr(space, name, None)
    # `super()` reaches the methods that this one hides.
    hidden = [vars(kind)[name] for kind in type(space).__mro__ if isinstance(vars(kind).get(name), FunctionType)]
    return name, getattr(space, name, None), hidden


def _is_bookkeeping(name: str, member: object) -> bool:
    """What Python itself puts into a class, as opposed to a method such as `__call__`."""
    is_special = name.startswith("_") and name.endswith("_") and not isinstance(member, FunctionType)
    return is_special or name == "_abc_impl" or type(member).__name__.endswith(("_descriptor", "_tuplegetter"))


def _used_by(function: FunctionType) -> list[Any]:
    """The values of its closure, the globals that it loads, and the modules that it imports."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    # `__class__` is there for `super()`, and would bring in methods that this one never calls.
    used = [cell.cell_contents for name, cell in cells if name != "__class__" and "empty" not in repr(cell)]
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                used.append(function.__globals__.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                used.append(_imported("." * steps[number - 2].argval + step.argval, function.__globals__))
    return used


def _imported(name: str, scope: Mapping[str, Any]) -> ModuleType | None:
    try:
        return import_module(name, scope.get("__package__"))
    except ImportError:
        return None


def _reduced(value: Any) -> list[Any]:
    """What pickle would store of it."""
    try:
        if _is_a(value, "lightning", "Trainer"):
            raise TypeError
        reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)
    except Exception as error:  # Each class refuses in a way of its own.
        raise Unknowable(f"uses a {type(value).__name__}") from error
    parts = [reduced] if isinstance(reduced, str) else reduced
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


@cache
def _release_of(module: str) -> tuple[str, str, str]:
    """With the module's own source, as a package may be installed anew under the same version."""
    source = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
    return module, str(version), xxhash.xxh3_64_hexdigest(source.read_bytes()) if source.suffix == ".py" else ""
