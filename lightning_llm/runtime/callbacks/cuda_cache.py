"""Giving cached GPU memory back."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_llm.errors import require_share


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
        self._relieve(trainer.strategy.root_device)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._relieve(trainer.strategy.root_device)

    def _relieve(self, device: torch.device) -> None:
        if device.type == "cuda":
            limit = self._threshold * torch.cuda.get_device_properties(device).total_memory
            if torch.cuda.memory_reserved(device) > limit:
                torch.cuda.empty_cache()
