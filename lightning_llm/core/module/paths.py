"""Building a module's fast path, and saying what it is."""

from functools import partial
from typing import TypeVar

from lightning_llm.console import say
from lightning_llm.core.module.task import TaskModule
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.packed.model import PackedModel

Path = TypeVar("Path", bound=PackedModel)


def probed_path(module: TaskModule, kind: type[Path], scoring: bool = False) -> Path:
    """At the first batch, when the model is on its device and has its final weights."""
    model = base_of(module.model)
    announce = partial(_announce, type(model).__name__, module.trainer.precision) if module._trainer else None
    path = kind(model, module._torch_compile, scoring, announce)
    if path.fallback:
        say(path.fallback)
    return path


def _announce(name: str, precision: str, parts: str) -> None:
    say(f"{name} runs in {precision} precision, with {parts}.")
