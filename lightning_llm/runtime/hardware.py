"""What a device offers: its best precision, and how much of its memory and arithmetic a run uses."""

import sys
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import Accelerator

from lightning_llm.console import say
from lightning_llm.modeling.transfer import has_queue


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device is a GPU with bfloat16 in hardware. Each of those has TF32 too."""
    asks = getattr(torch.get_device_module(device), "is_bf16_supported", None) if has_queue(device) else None
    return bool(asks and asks(including_emulation=False))


def first_device(accelerator: Any) -> torch.device:
    """A device of the kind that a Trainer with this `accelerator` will take, for choosing a precision."""
    if isinstance(accelerator, Accelerator):
        return torch.device(accelerator.get_parallel_devices(accelerator.parse_devices(1))[0])
    return torch.device("cuda" if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() else "cpu")


def count_devices(accelerator: Any, devices: Any) -> int:
    """How many processes a Trainer with these settings starts on this machine."""
    if isinstance(devices, list) or "," in str(devices):
        return len(devices if isinstance(devices, list) else devices.strip(",").split(","))
    if str(devices) in ("auto", "-1"):
        return torch.cuda.device_count() if first_device(accelerator).type == "cuda" else 1
    return int(devices)


def advise_on_precision(trainer: Trainer) -> None:
    if trainer.precision == "32-true" and has_bfloat16(trainer.strategy.root_device):
        say("This run is in float32, which is several times slower on this GPU. Set the precision to bf16-mixed.")


def peak_memory(device: torch.device) -> int:
    """The most bytes that tensors have taken on a GPU, or the whole process on a CPU. 0 where that is unknown."""
    if has_queue(device):
        return int(torch.get_device_module(device).max_memory_allocated(device))
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
