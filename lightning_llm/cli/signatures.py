"""The options of our public classes and of Lightning's Trainer, read from their source so that nothing is imported."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lightning_llm

Options = dict[str, tuple[str, ...]]
"""By each option's name, the words that it must be one of, or none if it takes other values."""


def task_classes(section: str) -> list[str]:
    """What can be the `class_path` of `model` or of `data`."""
    names = (name for name in dir(lightning_llm) if name.endswith("Module") and not name.startswith("Task"))
    return [f"lightning_llm.{name}" for name in names if name.endswith("DataModule") == (section == "data")]


def public_options(name: str) -> Options:
    """Of one of the package's public classes, with those that its `**kwargs` pass on."""
    return _options(*_definition("lightning_llm", name))


def trainer_options() -> Options:
    return dict.fromkeys(_options(*_definition("lightning.pytorch.trainer.trainer", "Trainer")), ())


def _options(module: str, kind: ast.ClassDef) -> Options:
    init = next((node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
    if init is None:
        fields = (node for node in kind.body if isinstance(node, ast.AnnAssign) and kind.decorator_list)
        hints: dict[str, Any] = {ast.unparse(node.target): node.annotation for node in fields}
    else:
        hints = {each.arg: each.annotation for each in (*init.args.args[1:], *init.args.kwonlyargs)}
    own = {name: _choices(module, hint) for name, hint in hints.items() if name != "_"}
    if kind.bases and (init is None or (init.args.kwarg and init.args.kwarg.arg == "kwargs")):
        inherited, fixed = _options(*_definition(module, ast.unparse(kind.bases[0]))), _passed_to_base(init)
        return {name: choices for name, choices in inherited.items() if name not in fixed} | own
    return own


def _passed_to_base(init: ast.FunctionDef | None) -> set[str | None]:
    calls = (node for node in ast.walk(init or ast.Pass()) if isinstance(node, ast.Call))
    return {each.arg for call in calls if ast.unparse(call.func) == "super().__init__" for each in call.keywords}


def _choices(module: str, hint: ast.expr | None) -> tuple[str, ...]:
    match hint:
        case ast.BinOp(left=left, right=ast.Constant(value=None)):
            return _choices(module, left)
        case ast.Name(id=name) if isinstance((found := _definition(module, name))[1], ast.Assign):
            return _choices(found[0], found[1].value)
        case ast.Subscript(value=ast.Name(id="Literal"), slice=values):
            words = ast.literal_eval(values)
            return words if isinstance(words, tuple) and all(isinstance(word, str) for word in words) else ()
    return ()


def _definition(module: str, name: str) -> tuple[str, Any]:
    """The module that defines a name and its statement there, if it is ours or `module` has it itself."""
    for node in _statements(module):
        match node:
            case ast.ClassDef(name=own) | ast.Assign(targets=[ast.Name(id=own)]) if own == name:
                return module, node
            case ast.ImportFrom(module=str(home)) if any(each.name == name for each in node.names):
                home = f"{module}.{home}" if node.level else home
                return _definition(home, name) if home.startswith("lightning_llm.") else (module, None)
    return module, None


@cache
def _statements(module: str) -> list[ast.stmt]:
    package, *parts = module.split(".")
    # Asked for a submodule, find_spec would import the package.
    place = Path(str(getattr(find_spec(package), "origin", None))).parent.joinpath(*parts)
    files = (place / "__init__.pyi", place / "__init__.py", place.with_suffix(".py"))
    return ast.parse(next(file for file in files if file.is_file()).read_bytes()).body
