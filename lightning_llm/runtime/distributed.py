"""What every rank does at the same point: slow work, such as opening a window, and pooling what each has found."""

from collections.abc import Callable
from concurrent.futures import wait
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import torch
from lightning import Trainer

from lightning_llm.data.threads import in_thread
from lightning_llm.errors import UserError
from lightning_llm.modeling.transfer import send

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 0.5
_is_awaited = ContextVar("is_awaited", default=False)


def on_every_rank(trainer: Trainer | None, work: Callable[[], T]) -> T:
    """Returns once every rank has done `work`, and raises on all if it fails on one.

    The work runs in a thread while the ranks keep checking on each other. So no collective waits long enough for the
    process group to time out, however much slower one machine is. A call from inside the work just does its own.
    """
    if trainer is None or trainer.world_size == 1 or not torch.distributed.is_initialized() or _is_awaited.get():
        return work()
    outcome = in_thread(partial(_awaited, work, trainer.strategy.root_device))
    while True:
        finished = bool(wait([outcome], _SECONDS_BETWEEN_CHECKS).done)
        error = outcome.exception() if finished else None
        own = torch.tensor([not finished, error is not None], dtype=torch.int32, device=trainer.strategy.root_device)
        busy, failed = trainer.strategy.reduce(own, reduce_op="sum").tolist()
        if failed:
            raise _agreed(error, trainer)
        if not busy:
            return outcome.result()


def on_first_rank(trainer: Trainer, work: Callable[[], T]) -> T | None:
    """The first rank does `work`. The others wait, however long it takes, and get None."""
    return on_every_rank(trainer, lambda: work() if trainer.is_global_zero else None)


def of_all_ranks(own: T, world_size: int) -> list[T]:
    """What each rank passed, in their order."""
    gathered = [own] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(gathered, own)
    return gathered


def largest_of_all_ranks(own: int, trainer: Trainer) -> int:
    if trainer.world_size == 1:
        return own
    return int(trainer.strategy.reduce(send(torch.tensor(own), trainer.strategy.root_device), reduce_op="max"))


def _awaited(work: Callable[[], T], device: torch.device) -> T:
    _is_awaited.set(True)
    # Each thread has a current device of its own, and starts on the machine's first.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return work()


def _agreed(error: BaseException | None, trainer: Trainer) -> BaseException:
    """A rank's own error, or else that of the first rank that has one."""
    messages = of_all_ranks(None if error is None else str(error), trainer.world_size)
    rank, message = next((rank, message) for rank, message in enumerate(messages) if message is not None)
    return error or UserError(f"On rank {rank}: {message}")
