"""Train language and speech models on the stock Lightning Trainer, straight from raw files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_llm.audio.dataset import ASRDataset
    from lightning_llm.data.rotating import RotatingFiles
    from lightning_llm.data.sources.source import Source
    from lightning_llm.datamodules.asr import ASRDataModule
    from lightning_llm.datamodules.base import TaskDataModule
    from lightning_llm.datamodules.dpo import DPODataModule
    from lightning_llm.datamodules.grpo import GRPODataModule
    from lightning_llm.datamodules.mlm import MLMDataModule
    from lightning_llm.datamodules.pretrain import PretrainDataModule
    from lightning_llm.datamodules.sft import SFTDataModule
    from lightning_llm.errors import UserError
    from lightning_llm.modules.asr import ASRModule
    from lightning_llm.modules.base import TaskModule
    from lightning_llm.modules.dpo import DPOModule
    from lightning_llm.modules.grpo import GRPOModule
    from lightning_llm.modules.mlm import MLMModule
    from lightning_llm.modules.pretrain import PretrainModule
    from lightning_llm.modules.sft import SFTModule
    from lightning_llm.objectives.rewards import length_reward, numeric_answer_reward, think_format_reward
    from lightning_llm.runtime.callbacks.cuda_cache import EmptyCudaCache
    from lightning_llm.runtime.callbacks.progress import StepProgressBar
    from lightning_llm.runtime.callbacks.run_folder import RunFolder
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
    "ASRDataModule": "datamodules.asr",
    "ASRDataset": "audio.dataset",
    "ASRModule": "modules.asr",
    "DPODataModule": "datamodules.dpo",
    "DPOModule": "modules.dpo",
    "EmptyCudaCache": "runtime.callbacks.cuda_cache",
    "GRPODataModule": "datamodules.grpo",
    "GRPOModule": "modules.grpo",
    "MLMDataModule": "datamodules.mlm",
    "MLMModule": "modules.mlm",
    "PackedTextDataset": "text.packed",
    "PretrainDataModule": "datamodules.pretrain",
    "PretrainModule": "modules.pretrain",
    "RotatingFiles": "data.rotating",
    "RunFolder": "runtime.callbacks.run_folder",
    "SFTDataModule": "datamodules.sft",
    "SFTModule": "modules.sft",
    "Source": "data.sources.source",
    "StepProgressBar": "runtime.callbacks.progress",
    "TaskDataModule": "datamodules.base",
    "TaskModule": "modules.base",
    "UserError": "errors",
    "length_reward": "objectives.rewards",
    "numeric_answer_reward": "objectives.rewards",
    "think_format_reward": "objectives.rewards",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
