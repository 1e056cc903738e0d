"""Train language models on the stock Lightning Trainer, straight from raw files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_llm.datamodules.base import TaskDataModule
    from lightning_llm.datamodules.pretrain import PretrainDataModule
    from lightning_llm.engine.sources import Source
    from lightning_llm.errors import UserError
    from lightning_llm.modules.base import TaskModule
    from lightning_llm.modules.pretrain import PretrainModule
    from lightning_llm.runtime.cuda_cache import EmptyCudaCache
    from lightning_llm.runtime.progress import StepProgressBar
    from lightning_llm.runtime.run_folder import RunFolder
    from lightning_llm.text.packed import PackedTextDataset

__all__ = [
    "EmptyCudaCache",
    "PackedTextDataset",
    "PretrainDataModule",
    "PretrainModule",
    "RunFolder",
    "Source",
    "StepProgressBar",
    "TaskDataModule",
    "TaskModule",
    "UserError",
]

# Each name is imported on first use: Lightning takes seconds to load, and much here needs none of it.
_HOMES = {
    "EmptyCudaCache": "runtime.cuda_cache",
    "PackedTextDataset": "text.packed",
    "PretrainDataModule": "datamodules.pretrain",
    "PretrainModule": "modules.pretrain",
    "RunFolder": "runtime.run_folder",
    "Source": "engine.sources",
    "StepProgressBar": "runtime.progress",
    "TaskDataModule": "datamodules.base",
    "TaskModule": "modules.base",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
