"""Tensors between the host and the device, without making either wait for the other.

The host runs ahead of a GPU, and queues its work. Reading a value from the device, or a plain copy to it, stops the
host until that queue is empty. So shapes and indices are worked out on the host, and are then sent.
"""

from collections.abc import MutableMapping
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_llm.compat.torch import times_changed

_ORIGINAL = "lightning_llm_host_original"


def has_queue(device: torch.device) -> bool:
    """Whether the device copies from pinned memory while the host goes on."""
    return device.type not in ("cpu", "meta", "mps")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that takes its turn in the device's queue."""
    if tensor.is_cpu and has_queue(device):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _send_on_copy_stream(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that runs beside the work already queued. `on_host` gives the original back for nothing."""
    module, stream = torch.get_device_module(device), _copy_stream(device)
    # A tensor of inference mode would not count the changes that are made to it.
    with torch.inference_mode(False), module.stream(stream):
        sent = send(tensor, device)
    module.current_stream(device).wait_stream(stream)
    sent.record_stream(module.current_stream(device))
    setattr(sent, _ORIGINAL, (tensor, times_changed(sent)))
    return sent


def send_ahead(batch: Any, device: torch.device) -> Any:
    """Send the tensors within a batch's mappings and lists. Any other object may have its own way to move."""
    if not has_queue(device):
        return batch
    if isinstance(batch, MutableMapping):
        sent = copy(batch)
        sent.update({name: send_ahead(value, device) for name, value in batch.items()})
        return sent
    if type(batch) is list:
        return [send_ahead(value, device) for value in batch]
    return _send_on_copy_stream(batch, device) if isinstance(batch, Tensor) and batch.is_cpu else batch


def on_host(tensor: Tensor) -> Tensor:
    """A tensor's values on the host. This reads the device unless they were sent ahead and are unchanged."""
    original, version = getattr(tensor, _ORIGINAL, (None, None))
    return original if original is not None and version == times_changed(tensor) else tensor.cpu()


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
