"""Classes for configs to name: most make a run go wrong at a chosen moment."""

import errno
import fcntl
import math
import os
import signal
import subprocess
import time

import torch
from lightning import Callback, LightningModule

from lightning_llm.core.module import base
from lightning_llm.runtime import checkpoints


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


class KillSwitch(Callback):
    """Dies where `$KILL` says, so that the killed and the resumed run have one command.

    `batch:N` is after the first micro-batch that follows step N, and `save:N` half-way through writing checkpoint N.
    `SIGTERM:N`, or another signal, goes at the first of those moments to the last rank and to its workers.
    `last rank:N` is that moment too, on that rank alone.
    """

    def __init__(self):
        self.where, _, step = os.environ.get("KILL", "never:-1").partition(":")
        self.step = int(step)

    def on_after_backward(self, trainer, pl_module):
        if self.where == "batch" and trainer.global_step == self.step:
            _die()
        is_last = trainer.global_rank == trainer.world_size - 1
        if self.where == "last rank" and trainer.global_step == self.step and is_last:
            _die()
        if self.where.startswith("SIG") and trainer.global_step == self.step and is_last:
            # From another process, as a scheduler's would be.
            subprocess.run(["kill", "-s", self.where[3:], "--", f"-{os.getpid()}"], start_new_session=True)

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        if self.where == "save" and trainer.global_step == self.step:
            checkpoints.flush_to_disk = lambda path: (os.truncate(path, path.stat().st_size // 2), _die())

    def on_train_end(self, trainer, pl_module):
        if self.where == "export":
            _die()


class SlowLastRank(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        time.sleep(0.05 if trainer.global_rank == trainer.world_size - 1 else 0)


class NoLocks(Callback):
    """As on a network file system where `flock` succeeds for everyone, or fails."""

    def __init__(self, fails: bool):
        def flock(*_):
            if fails:
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

        fcntl.flock = flock


class Checksum(LightningModule):
    """Its one weight ends as the sum of all the ids that were trained on, over the number of ranks."""

    def __init__(self):
        super().__init__()
        self.total = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        return -self.total * batch["input_ids"].sum() * (batch["labels"] != -100).any()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class PoisonLastRank(Callback):
    """Makes the `loss` or the `gradient` of the last rank's micro-batches not finite, in the given steps."""

    def __init__(self, what: str, steps: list[int]):
        self.what, self.steps = what, steps

    def on_train_start(self, trainer, pl_module):
        compute_loss = pl_module.compute_loss

        def poisoned(batch):
            sums = dict(compute_loss(batch))
            is_last = trainer.global_rank == trainer.world_size - 1
            if pl_module.training and is_last and trainer.global_step + 1 in self.steps:
                if self.what == "loss":
                    sums["loss"] = sums["loss"] + math.inf
                else:
                    sums["loss"].register_hook(lambda gradient: gradient * math.nan)
            return sums

        pl_module.compute_loss = poisoned


class RunOutOfMemory(Callback):
    """As a small device would: the last rank fails on a pass of more than `tokens`, from step `first_step` on.

    It fails `where` the model's last layer begins its `forward` pass, or its `backward` pass has just ended. With
    `once`, only the first such pass fails.
    """

    def __init__(self, where: str, tokens: int, first_step: int = 1, once: bool = False):
        self.where, self.tokens, self.first_step, self.once, self.faults = where, tokens, first_step, once, 0

    def on_train_start(self, trainer, pl_module):
        def fail(*_):
            if not (self.once and self.faults):
                self.faults += 1
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def before(layer, arguments):
            states = arguments[0]
            if states.shape[:-1].numel() <= self.tokens or trainer.global_step + 1 < self.first_step:
                return
            if self.where == "forward":
                fail()
            elif states.requires_grad:
                states.register_hook(fail)

        if trainer.global_rank == trainer.world_size - 1:
            layers = next(part for part in pl_module.modules() if isinstance(part, torch.nn.ModuleList))
            layers[-1].register_forward_pre_hook(before)


class TryOnCpu(Callback):
    """Has the run try its worst micro-batch, as it would on a GPU."""

    def on_train_start(self, trainer, pl_module):
        base.is_worth_trying = lambda trainer: True
