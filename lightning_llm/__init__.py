"""Train language and speech models on the stock Lightning Trainer, straight from raw files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_llm.audio.dataset import ASRDataset
    from lightning_llm.core.datamodule.task import TaskDataModule
    from lightning_llm.core.module.task import TaskModule
    from lightning_llm.data.rotating import RotatingFiles
    from lightning_llm.data.sources.source import Source
    from lightning_llm.errors import UserError
    from lightning_llm.runtime.callbacks.cuda_cache import EmptyCudaCache
    from lightning_llm.runtime.callbacks.progress import StepProgressBar
    from lightning_llm.runtime.callbacks.run_folder import RunFolder
    from lightning_llm.tasks.asr.data import ASRDataModule
    from lightning_llm.tasks.asr.module import ASRModule
    from lightning_llm.tasks.dpo.data import DPODataModule
    from lightning_llm.tasks.dpo.module import DPOModule
    from lightning_llm.tasks.grpo.data import GRPODataModule
    from lightning_llm.tasks.grpo.module import GRPOModule
    from lightning_llm.tasks.grpo.rewards import length_reward, numeric_answer_reward, think_format_reward
    from lightning_llm.tasks.mlm import MLMDataModule, MLMModule
    from lightning_llm.tasks.pretrain import PretrainDataModule, PretrainModule
    from lightning_llm.tasks.sft import SFTDataModule, SFTModule
    from lightning_llm.text.packed import PackedTextDataset

__all__ = [
    "ASRDataModule",
    "ASRDataset",
    "ASRModule",
    "DPODataModule",
    "DPOModule",
    "EmptyCudaCache",
    "GRPODataModule",
    "GRPOModule",
    "MLMDataModule",
    "MLMModule",
    "PackedTextDataset",
    "PretrainDataModule",
    "PretrainModule",
    "RotatingFiles",
    "RunFolder",
    "SFTDataModule",
    "SFTModule",
    "Source",
    "StepProgressBar",
    "TaskDataModule",
    "TaskModule",
    "UserError",
    "length_reward",
    "numeric_answer_reward",
    "think_format_reward",
]

# Each name is imported on first use: Lightning takes seconds to load, and much here needs none of it.
_HOMES = {
    "ASRDataModule": "tasks.asr.data",
    "ASRDataset": "audio.dataset",
    "ASRModule": "tasks.asr.module",
    "DPODataModule": "tasks.dpo.data",
    "DPOModule": "tasks.dpo.module",
    "EmptyCudaCache": "runtime.callbacks.cuda_cache",
    "GRPODataModule": "tasks.grpo.data",
    "GRPOModule": "tasks.grpo.module",
    "MLMDataModule": "tasks.mlm",
    "MLMModule": "tasks.mlm",
    "PackedTextDataset": "text.packed",
    "PretrainDataModule": "tasks.pretrain",
    "PretrainModule": "tasks.pretrain",
    "RotatingFiles": "data.rotating",
    "RunFolder": "runtime.callbacks.run_folder",
    "SFTDataModule": "tasks.sft",
    "SFTModule": "tasks.sft",
    "Source": "data.sources.source",
    "StepProgressBar": "runtime.callbacks.progress",
    "TaskDataModule": "core.datamodule.task",
    "TaskModule": "core.module.task",
    "UserError": "errors",
    "length_reward": "tasks.grpo.rewards",
    "numeric_answer_reward": "tasks.grpo.rewards",
    "think_format_reward": "tasks.grpo.rewards",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
