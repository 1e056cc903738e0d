"""Borrow a model, and give it back as it was."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

_ABSENT = object()


@contextmanager
def overridden(changes: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Set instance attributes, given as (owner, name, value), for the length of the block."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((owner, name, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` on the CPU and on `device`, then restore both generators."""
    accelerated = device.type not in ("cpu", "meta")
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type if accelerated else "cpu"):
        # torch.manual_seed would also reseed the devices that are not restored.
        torch.default_generator.manual_seed(seed)
        if accelerated:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' advice about calls that the user did not make."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """Evaluation mode. Each submodule gets its own mode back, since a frozen part may differ from the rest."""
    return overridden((module, "training", False) for module in model.modules())


@contextmanager
def exact_frequencies(model: nn.Module) -> Iterator[None]:
    """Undo a cast of the rotary frequencies. In half precision they turn a late position by a wrong angle."""
    kept = [(name, buffer) for name, buffer in model.named_buffers() if "inv_freq" in name]
    yield
    for name, buffer in kept:
        path, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(path), own_name, buffer.to(model.get_buffer(name).device))
