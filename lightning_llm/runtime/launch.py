"""Refusing, at the start, a way of running that would hang or train wrongly."""

import os

from lightning import Trainer
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lightning_llm.errors import UserError


def require_matching_processes(trainer: Trainer) -> None:
    """With too few, the ranks wait for ever. With too many, several runs write into one folder."""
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
