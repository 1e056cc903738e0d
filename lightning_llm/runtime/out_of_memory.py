"""Knowing that memory has run out, getting it back, and saying what to change if that is not enough."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from lightning_llm.compat.lightning import attached_trainer
from lightning_llm.errors import UserError
from lightning_llm.modeling.transfer import has_queue

T = TypeVar("T")

# Libraries that allocate for themselves, and the CPU's allocator, raise a plain RuntimeError.
_SIGNS = ("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "can't allocate memory", "out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_told or isinstance(error, torch.OutOfMemoryError)


def attempt(work: Callable[[], T]) -> tuple[T] | None:
    """The result of `work`, or None if memory runs out. The error is let go, since its frames hold the tensors."""
    try:
        return (work(),)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return None


def reclaim(device: torch.device) -> None:
    """Give a GPU back what is held by garbage, and by the allocator's cache."""
    if has_queue(device):
        gc.collect()
        torch.get_device_module(device).empty_cache()


@contextmanager
def explaining(module: Any, where: str) -> Iterator[None]:
    """For work that cannot be done again in parts."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise no_room(module, where) from error


def no_room(module: Any, where: str) -> UserError:
    """The error that ends the run. It sets apart the settings that a resume allows."""
    settings, trainer = module.hparams, attached_trainer(module)
    on_resume = ["set gradient_checkpointing to true"] * (settings.get("gradient_checkpointing") is False)
    on_resume += ["lower generation_batch_size"] * ("generation_batch_size" in settings)
    on_resume += ["use a larger device or shard over more"]
    anew = ["lower batch_tokens and max_length" if "lora" in settings else "lower batch_frames and max_clip_frames"]
    anew += [f"set {name}" for name in ("lora", "quantize") if name in settings and not settings[name]]
    if trainer is not None and trainer.global_step:
        advice = f"Its last checkpoint is whole. To resume from it, {_either(on_resume)}. In a new run, {_either(anew)}"
        where = f"after step {trainer.global_step:,}, {where}"
    else:
        advice = f"To make it fit, {_either([*on_resume[:-1], *anew, on_resume[-1]])}"
    return UserError(f"The run is out of memory {where}. {advice}. `lightning-llm estimate` says what fits.")


def _either(ways: list[str]) -> str:
    return ", or ".join(ways)
