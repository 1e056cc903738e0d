"""FSDP2 over all ranks, on Lightning's `ModelParallelStrategy`."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_llm.compat.lightning import shard_without_tensor_parallelism
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.muon import Muon
from lightning_llm.runtime.gradients import Gradient, ShardedGradient
from lightning_llm.runtime.strategies import shard_files
from lightning_llm.runtime.strategies.base import ShardedStrategy
from lightning_llm.runtime.strategies.folder import LAYOUT


class Fsdp(ShardedStrategy, ModelParallelStrategy):  # type: ignore[misc]
    kind = "FSDP"

    def setup_environment(self) -> None:
        if not shard_without_tensor_parallelism(self):
            raise UserError(
                "The model is sharded over all devices, without tensor parallelism. "
                "Leave the strategy's data_parallel_size and tensor_parallel_size unset."
            )
        super().setup_environment()

    def gradient(self) -> Gradient:
        return ShardedGradient(self._trained.values(), self.root_device)

    def _shard_trained(self, copy: nn.Module, whole: nn.Module) -> None:
        self._shard(copy, whole)
        # Ranks that use other weights of a layer, such as its experts, would otherwise add up unlike gradients.
        if fill_unused := getattr(base_of(copy), "set_reduce_scatter_unused_params", None):
            fill_unused(True)

    def _whole(self, weight: nn.Parameter) -> Tensor:
        assert isinstance(weight, DTensor)
        return weight.full_tensor()

    def _start_training(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)
        if not isinstance(optimizer := self.optimizers[0], Muon):
            self._require_elementwise(optimizer)
        if self._resumed is None:
            return
        path, checkpoint = self._resumed
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if LAYOUT in checkpoint:
            state = shard_files.load_fsdp(path, checkpoint, self._trained, weights)
        else:
            state = _in_shards(checkpoint["optimizer_states"][0], weights)
        optimizer.load_state_dict(state)

    def _save_shards(self, folder: Path) -> dict[str, Any]:
        return shard_files.save_fsdp(folder, self._trained, self.optimizers[0].state_dict())


def _in_shards(saved: dict[str, Any], weights: list[Any]) -> dict[str, Any]:
    """This rank's part of the optimiser state of a run that was not sharded."""

    def own_part(value: object, weight: Any) -> object:
        if not isinstance(value, torch.Tensor) or value.shape != weight.shape:
            return value
        return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)

    states = saved["state"].items()
    return saved | {"state": {n: {key: own_part(v, weights[n]) for key, v in state.items()} for n, state in states}}
