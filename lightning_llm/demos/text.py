"""`demo://text`: Python's help topics and the docstrings of its standard library."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_SHORTEST = 200
_LONG_ENOUGH = 2000
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data", "encodings"}


def records() -> Iterator[dict[str, str]]:
    yield from ({"text": text} for text in dict.fromkeys(_documents()))


def _documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    for _, topic in sorted(topics.items()):
        yield from _gather(topic.split("\n\n"))
    library = Path(sysconfig.get_path("stdlib"))
    for module in _modules(library):
        yield from _gather(_docstrings(module))


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in _LEFT_OUT and (path / "__init__.py").exists():
            yield from _modules(path)


def _docstrings(module: Path) -> list[str]:
    """In source order. The module is parsed and never imported, as some act on import."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(module.read_bytes())
    except (SyntaxError, OSError):
        return []
    # A docstring is free to hold a lone surrogate, and JSON is not.
    return [text.encode(errors="replace").decode() for text in _docstrings_under(tree)]


def _docstrings_under(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    if text := ast.get_docstring(node):
        yield text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings_under(child)


def _gather(paragraphs: list[str]) -> Iterator[str]:
    """Join neighbouring paragraphs into documents of a useful length."""
    document = ""
    for paragraph in paragraphs:
        document = f"{document}\n\n{paragraph}".strip()
        if len(document) >= _LONG_ENOUGH:
            yield document
            document = ""
    if len(document) >= _SHORTEST:
        yield document
