"""Refusing, at the start, a way of running that would hang or train wrongly."""

import os
import time
from pathlib import Path

from lightning import Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from lightning_llm.data.atomic import partial_name, remove
from lightning_llm.errors import UserError
from lightning_llm.runtime.distributed import on_every_rank, on_first_rank

# NFS may go on saying that a file is missing for a minute after another node has made it.
_SECONDS_TO_APPEAR = 90


def require_matching_processes(trainer: Trainer) -> None:
    """Refuse a launcher's wrong number of processes: too few wait for ever, and too many run into one folder."""
    if TorchElasticEnvironment.detect():
        launcher, total, each = "torchrun", int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        launcher, total = "SLURM", int(os.environ["SLURM_NTASKS"])
        each = -(-total // int(os.environ.get("SLURM_NNODES", 1)))
    else:
        return
    if (trainer.num_devices, trainer.num_devices * trainer.num_nodes) != (each, total):
        raise UserError(
            f"{launcher} started {total} process(es), {each} a node, but trainer.devices is {trainer.num_devices} "
            f"and trainer.num_nodes is {trainer.num_nodes}. Each device needs one process: start that many, or set "
            f"trainer.devices to {each} and trainer.num_nodes to {total // each}."
        )
    # A batch script's own shell has the variables of the job's tasks, though none of them has been started.
    if launcher == "SLURM" and total > 1 and "SLURM_STEP_ID" not in os.environ:
        raise UserError(f"The job has {total} tasks, but only this one was started. Put srun before the command.")


def require_shared_folder(trainer: Trainer, folder: Path) -> None:
    """Refuse a folder that the nodes do not share, or each would keep part of a checkpoint. Every rank calls this."""
    if trainer.num_nodes == 1:
        return
    mark = folder / trainer.strategy.broadcast(partial_name(folder / "shared").name)

    def make() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def find() -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not mark.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"{folder} is not the folder that the first node has under that name. "
                    "Put trainer.default_root_dir on a disk that all nodes share."
                )
            time.sleep(0.2)

    on_first_rank(trainer, make)
    try:
        on_every_rank(trainer, find)
    finally:
        if trainer.is_global_zero:
            remove(mark)
