"""Stopping on a signal, between two steps and on all ranks at once."""

import signal
import sys
from typing import NoReturn

import torch
from lightning import Trainer

from lightning_llm.compat.lightning import keep_signal_handlers
from lightning_llm.console import say
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.callbacks.signals import SignalWatch, exit_status, requeue_if_asked


class Preemption(SignalWatch):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._agreed = 0
        keep_signal_handlers(trainer)

    def agree(self) -> bool:
        """Called by every rank after each step or validation batch: whether any of them has had a signal."""
        self._agreed = self.received
        if self._trainer.world_size > 1:
            own = send(torch.tensor(self.received), self._trainer.strategy.root_device)
            self._agreed = int(self._trainer.strategy.reduce(own, reduce_op="max"))
        if self._agreed:
            self.received = self._agreed
            self.lift_deadline()
        return bool(self._agreed)

    def leave(self) -> NoReturn:
        """Called by every rank once the checkpoint is written."""
        name, step = signal.Signals(self._agreed).name, self._trainer.global_step
        say(f"Saved after step {step:,}, and stopping on {name}. The same command goes on from here.")
        if self._trainer.is_global_zero:
            requeue_if_asked(self._agreed)
        self._trainer.strategy.barrier()
        sys.exit(exit_status(self._agreed))
