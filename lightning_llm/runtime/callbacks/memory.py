"""When freed memory goes back to the system: a GPU's cache, and a CPU run's heap."""

import ctypes
import os
import platform
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_llm.errors import require_share

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# The thresholds at which glibc's own adjustment ends, once a process has freed large blocks.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}
_USERS_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


class EmptyCudaCache(Callback):
    """Empties PyTorch's CUDA cache after a batch that leaves too much of the device reserved.

    Batches of varying size fragment the cache. Emptying it makes the next batch slower, so it is not done every time.

    Args:
        threshold: The share of the device's memory above which the cache is emptied.
    """

    def __init__(self, *, threshold: float = 0.9) -> None:
        require_share(threshold=threshold)
        self._threshold = threshold

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if (device := trainer.strategy.root_device).type == "cuda":
            limit = self._threshold * torch.cuda.get_device_properties(device).total_memory
            if torch.cuda.memory_reserved(device) > limit:
                torch.cuda.empty_cache()

    on_validation_batch_end = on_train_batch_end


class KeepFreedMemory(Callback):
    """Sets glibc's allocator for a fit. It is a callback because a module hears nothing of a fit that raises.

    glibc hands each batch's activations and gradients back to the kernel, and the next batch then faults them in again,
    at about a millisecond a megabyte. PyTorch caches a GPU's memory for the same reason.
    """

    _is_keeping = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_keeping = pl_module.device.type == "cpu"
        if self._is_keeping:
            _set(_KEEPING)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_keeping:
            _set(_USUAL)
        self._is_keeping = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


def _set(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _USERS_SETTINGS):
        libc = ctypes.CDLL(None)
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
