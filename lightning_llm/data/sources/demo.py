"""Finding the file of a `demo://` source."""

import pkgutil
from importlib import import_module
from pathlib import Path

from lightning_llm.errors import UserError, suggestion

_PACKAGE = "lightning_llm.demos.data"


def demo_file(name: str, folder: Path) -> Path:
    """The file of `demo://name` in `folder`, written on first use by the `write` of the module of that name."""
    known = [module.name for module in pkgutil.iter_modules(import_module(_PACKAGE).__path__)]
    if name not in known:
        listed = ", ".join(f"demo://{each}" for each in known)
        raise UserError(f"demo://{name} does not exist.{suggestion(name, known)} The demo sources are: {listed}.")
    return Path(import_module(f"{_PACKAGE}.{name}").write(folder))
