"""The options that a task passes on to its base class as `**kwargs`, listed so that an editor can offer and check them.

The base class's own signature has their defaults, and its docstring explains them.
"""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from lightning_llm.core.module.schedules import ScheduleName
from lightning_llm.data.options import Dedup
from lightning_llm.data.skipping import SkipOption
from lightning_llm.data.sources.memory import InMemory
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, suggestion

# Path comes last, because jsonargparse saves whatever reaches it as a string.
Inputs = str | list[str | Source | Path] | Source | Path | InMemory
TokenizerChoice = str | Path | PreTrainedTokenizerBase | None


class OptimizerOptions(TypedDict, total=False):
    learning_rate: float | None
    weight_decay: float | None
    optimizer: dict[str, Any] | str | Callable[..., Optimizer] | None
    max_tokens: int | float | str | None
    schedule: ScheduleName
    warmup_steps: float
    min_lr_ratio: float
    decay_share: float


class ModuleOptions(OptimizerOptions, total=False):
    model_config: dict[str, Any] | None
    model_kwargs: dict[str, Any] | None
    tokenizer: TokenizerChoice
    lora: bool | dict[str, Any] | None
    quantize: Literal["4bit", "8bit"] | None
    gradient_checkpointing: bool
    torch_compile: bool
    aux_loss_coef: float | None
    sample_prompts: list[str] | None
    sample_max_new_tokens: int
    sample_temperature: float


class SharedDataOptions(TypedDict, total=False):
    """Those that no task gives a default of its own."""

    val: Inputs | None
    test: Inputs | None
    predict: Inputs | None
    val_size: int | None
    skip: SkipOption
    columns: dict[str, str | None] | None
    transform: str | Callable[[Any], Any] | None
    allow_mix_change: bool
    batches_per_step: int | None
    seed: int
    shuffle: bool
    num_workers: int
    window_size: int | str
    shuffle_buffer: int | str | None
    cache_dir: str | Path | None
    cache_limit: int | str | None
    max_bad_fraction: float


class TextOptions(SharedDataOptions, total=False):
    tokenizer: TokenizerChoice
    batch_tokens: int | None
    dedup_threshold: float
    decontaminate: Inputs | None
    decontaminate_words: int


class DataOptions(TextOptions, total=False):
    max_length: int
    dedup: Dedup


class ChatDataOptions(DataOptions, total=False):
    chat_template: str | Path | None
    chat_template_kwargs: dict[str, Any] | None
    templated: bool


def refuse_unknown(task: object, names: Iterable[str]) -> None:
    """From the last constructor that `**kwargs` reach. Python's own error would name that class, and offer nothing."""
    for name in names:
        constructors = (vars(kind).get("__init__") for kind in type(task).__mro__)
        known = {option for each in constructors if each for option in inspect.signature(each).parameters}
        raise UserError(f"{type(task).__name__} has no option {name}.{suggestion(name, known)}")
