"""Other libraries' private names stay in `compat/`, and a task is built on public names and a shallow base.

The checks read the syntax tree. A private name counts as ours if our code defines it and no library's class that we
inherit from has it too.
"""

import ast
import dis
import re
import sys
from collections import defaultdict
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

PACKAGE = "lightning_llm"
ROOT = Path(__file__).parents[1]

# Python documents these, despite their underscores.
DOCUMENTED = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}
# Special names that are a library's own, and no protocol of Python's.
NOT_A_PROTOCOL = {"__compatible_ops__"}
TAKE_A_NAME = {"getattr", "setattr", "hasattr", "delattr", "attrgetter", "methodcaller", "import_module"}


def is_private(name):
    is_special = name.endswith("__") and name not in NOT_A_PROTOCOL
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not is_special and name not in DOCUMENTED


def is_ours(kind):
    return kind.__module__.partition(".")[0] == PACKAGE


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "type(self)")


def defined_in(tree):
    """The private names that a file or a class gives to its functions, its fields and its own objects."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own_object(node.value):
            names.add(node.attr)
    return set(filter(is_private, names))


@cache
def private_names_of(kind):
    """Those of a class itself, and the attributes of `self` that its methods use."""
    members = [getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(kind).values()]
    steps = [step for member in members if isinstance(member, FunctionType) for step in dis.get_instructions(member)]
    attributes = [step.argval for before, step in pairwise(steps) if before.argval == "self" and "ATTR" in step.opname]
    return {name for name in (*vars(kind), *attributes) if is_private(name) and name != "_abc_impl"}


class File:
    def __init__(self, module, text):
        self.name, self.tree = module.__name__, ast.parse(text)
        self.part = self.name.split(".")[:2][-1]
        found = (node for node in self.tree.body if isinstance(node, ast.ClassDef))
        self.classes = {node: getattr(module, node.name) for node in found}
        self.assigned = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self.assigned[node.targets[0].id].append(node.value)

    def inherited(self, kind, ours):
        """The private names of a class's bases: of the libraries' only, or with `ours` of all."""
        return {name for base in kind.__mro__[1:] if ours or not is_ours(base) for name in private_names_of(base)}

    def uses(self, tree):
        """Each private name that is reached through an object, as (line, name, whether the object is `self`)."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                yield node.lineno, node.attr, is_own_object(node.value)
            for owner, given in named_by_string(node):
                for name in filter(is_private, self.strings_behind(given)):
                    yield node.lineno, name, is_own_object(owner)

    def strings_behind(self, node):
        """A literal, or the literals that the file assigns to a variable of this name."""
        values = self.assigned[node.id] if isinstance(node, ast.Name) else [node]
        return [each.value for each in values if isinstance(each, ast.Constant) and isinstance(each.value, str)]

    def imports(self):
        """Each dotted name that is imported, or that a string holds."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from ((node.lineno, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[a-z]\w+([.:]\w+)+", str(node.value)):
                yield node.lineno, node.value.replace(":", ".")

    def private_imports(self, ours):
        for line, path in self.imports():
            if any(map(is_private, path.split("."))) and path.startswith(f"{PACKAGE}.") == ours:
                yield f"{self.name}:{line}: {path}"


def named_by_string(node):
    """(object, name) in `getattr(object, name)`, in `vars(object)[name]`, and in an (object, name, value) triple."""
    match node:
        case ast.Call(func=ast.Name(id=function), args=[owner, *rest]) if function in TAKE_A_NAME:
            yield owner, rest[0] if rest else owner
        case ast.Tuple(elts=[ast.Name() | ast.Attribute() as owner, name, _]):
            yield owner, name
        case (
            ast.Subscript(value=space, slice=name)
            | ast.Call(func=ast.Attribute(value=space), args=[name, *_])
            | ast.Compare(left=name, comparators=[space])
        ):
            match space:
                case ast.Call(func=ast.Name(id="vars"), args=[owner]) | ast.Attribute(value=owner, attr="__dict__"):
                    yield owner, name


def library_faults(files):
    """Where a file outside `compat/` touches a private name of another library, or patches one."""
    theirs = {name for file in files for kind in file.classes.values() for name in file.inherited(kind, ours=False)}
    ours = {name for file in files for name in defined_in(file.tree)}
    for file in (file for file in files if file.part != "compat"):
        yield from file.private_imports(ours=False)
        own = defined_in(file.tree)
        for line, name, is_self in file.uses(file.tree):
            if name not in ours or (name in theirs and not is_self and name not in own):
                yield f"{file.name}:{line}: {name}"
        for node, kind in file.classes.items():
            touched = defined_in(node) | {name for _, name, is_self in file.uses(node) if is_self}
            for name in touched & file.inherited(kind, ours=False):
                yield f"{file.name}:{node.lineno}: {node.name} shares {name} with a library's base class"
        for node in ast.walk(file.tree):
            match node:
                case ast.Call(func=ast.Name(id="patch") | ast.Attribute(value=ast.Name(id="patch"), attr="object")):
                    yield f"{file.name}:{node.lineno}: a patch"


def task_faults(files):
    """Where a file in `tasks/` touches a private name that is not its class's own, or has a class too deep."""
    for file in (file for file in files if file.part == "tasks"):
        yield from file.private_imports(ours=True)
        yield from (f"{file.name}:{line}: {name}" for line, name, is_self in file.uses(file.tree) if not is_self)
        for node, kind in file.classes.items():
            own, used = defined_in(node), {name for _, name, is_self in file.uses(node) if is_self}
            for name in (used - own) | (own & file.inherited(kind, ours=True)):
                yield f"{file.name}:{node.lineno}: {name} belongs to a base class of {node.name}"
            if len(above := [base.__name__ for base in kind.__mro__[1:] if is_ours(base)]) > 2:
                yield f"{file.name}:{node.lineno}: {node.name} has {', '.join(above)} above it"


@pytest.fixture(scope="module")
def package():
    files = []
    for path in sorted(path for path in (ROOT / PACKAGE).rglob("*.py") if path.stem != "__main__"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        files.append(File(import_module(name), path.read_text(encoding="utf-8")))
    return files


def test_only_compat_touches_a_private_name_of_another_library(package):
    faults = list(library_faults(package))
    assert not faults, "\n".join(faults)


def test_a_task_uses_only_public_names_and_has_at_most_two_classes_of_ours_above_it(package):
    faults = list(task_faults(package))
    assert not faults, "\n".join(faults)


def test_each_file_of_compat_has_a_test_and_its_library_an_upper_bound():
    project = (ROOT / "pyproject.toml").read_text()
    for library in (path.stem for path in (ROOT / PACKAGE / "compat").glob("[a-z]*.py")):
        assert (ROOT / "tests" / "compat" / f"test_{library}.py").is_file()
        assert re.search(rf'"{library.replace("_", "-")}(\[\w+\])?>=[\d.]+,<[\d.]+"', project), library


BASES = """
from lightning import LightningModule
class Base(LightningModule):
    def __init__(self): self._sums = []
    def _hook(self): ...
class Middle(Base): ...
class Deep(Middle): ...
class Timer:
    def __init__(self, trainer): self._trainer = trainer
"""


@pytest.fixture
def faults(monkeypatch):
    def load(name, text):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(text, vars(module))
        return File(module, text)

    def find(part, text):
        files = [load(f"{PACKAGE}.bases", BASES)]
        files.append(load(f"{PACKAGE}.{part}.snippet", f"from {PACKAGE}.bases import *\n{text}"))
        return [*library_faults(files), *task_faults(files)]

    return find


@pytest.mark.parametrize(
    "text",
    [
        "from torch.utils._pytree import tree_leaves",
        "from lightning.fabric.utilities.cloud_io import _load",
        "import torch._C",
        "LOGGER = 'huggingface_hub.utils._http'",
        "def f(tensor): return tensor._version",
        "def f(module): return module._trainer",
        "def f(ops): return ops.__compatible_ops__",
        "def f(model): return getattr(model, '_is_stateful', False)",
        "def f(config): vars(config)['_name_or_path'] = ''",
        "def f(config): return config.__dict__.get('_name_or_path')",
        "def f(config): return [(config, '_attn_implementation_internal', None)]",
        "NAME = '_gradient_checkpointing_func'\ndef f(layer): return NAME in vars(layer)",
        "class A(Base):\n def f(self): return self._trainer",
        "class A(Base):\n def f(self): self._hparams_initial = {}",
        "class A(Base):\n def _apply(self, function): ...",
        "from unittest.mock import patch\ndef f(model): return patch.object(model, 'save')",
    ],
)
def test_a_librarys_private_name_is_found_unless_it_is_in_compat(faults, text):
    assert faults("runtime", text)
    assert not faults("compat", text)


@pytest.mark.parametrize(
    "text",
    [
        "class A(Middle):\n def f(self): return self._sums",
        "class A(Middle):\n def f(self): self._sums = []",
        "class A(Middle):\n def _hook(self): ...",
        "class A(Middle):\n def f(self): super()._hook()",
        "class A(Middle):\n def f(self): return getattr(self, '_sums')",
        "def f(data): return data._sums",
        "def f(data): return hasattr(data, '_hook')",
        "def f():\n from lightning_llm.bases import _hook",
        "class A(Deep): ...",
    ],
)
def test_what_only_a_task_may_not_do(faults, text):
    assert faults("tasks", text)
    assert not faults("runtime", text)


@pytest.mark.parametrize(
    "text",
    [
        "class A(Middle):\n def f(self): self._beta = self._scale()\n def _scale(self): return _LIMIT\n_LIMIT = 1",
        "class A:\n def __init__(self, trainer): self._trainer = trainer",
        "def f(row, table): return row._replace(length=table['_length']), type(row).__name__",
        "import os\nfrom unittest.mock import patch\ndef f(): return patch.dict(os.environ, A='1')",
    ],
)
def test_own_and_documented_names_are_allowed(faults, text):
    assert faults("tasks", text) == []
