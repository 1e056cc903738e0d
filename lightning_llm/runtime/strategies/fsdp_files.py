"""FSDP's part of a checkpoint: trained weights and the optimiser's tensors, as a torch distributed checkpoint."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from lightning_llm.compat.torch import CHECKPOINT_INDEX_NAMES
from lightning_llm.errors import UserError, one_line
from lightning_llm.runtime.strategies.folder import LAYOUT, disk_error_in

_FOLDER = "fsdp"
_OPTIMIZER = "optimizer."


def save(folder: Path, weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Write the weights and the optimiser's tensors, and return the rest of its state, which is plain."""
    tensors = {name: weight.detach() for name, weight in weights.items()}
    plain: dict[int, dict[str, Any]] = {}
    for number, state in optimizer["state"].items():
        plain[number] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        tensors |= {f"{_OPTIMIZER}{number}.{key}": state[key] for key in state.keys() - plain[number].keys()}
    try:
        distributed_checkpoint.save(tensors, storage_writer=_Writer(folder / _FOLDER))  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error
    return {"optimizer": {"state": plain, "param_groups": optimizer["param_groups"]}}


def load_shards(
    path: Path, checkpoint: Mapping[str, Any], weights: Mapping[str, Tensor], in_optimizer: Sequence[Tensor]
) -> dict[str, Any]:
    """Fill this rank's part of `weights`, and return its part of the optimiser's state."""
    tensors = {name: weight.detach() for name, weight in weights.items()}
    for name, saved in _index(path).items():
        if name.startswith(_OPTIMIZER):
            weight = in_optimizer[int(name.split(".")[1])]
            like = weight if saved.size == weight.shape else torch.empty(saved.size)
            tensors[name] = torch.empty_like(like, dtype=saved.properties.dtype)
    _load(path, tensors, alone=False)
    return _optimizer_state(checkpoint, tensors)


def load_whole(path: Path, checkpoint: Mapping[str, Any], optimizer: bool) -> dict[str, Any]:
    """For one process: a `state_dict` of the trained weights, and if asked for, the `optimizer_states`."""
    wanted = {name: saved for name, saved in _index(path).items() if optimizer or not name.startswith(_OPTIMIZER)}
    tensors = {name: torch.empty(saved.size, dtype=saved.properties.dtype) for name, saved in wanted.items()}
    with warnings.catch_warnings(action="ignore"):
        _load(path, tensors, alone=True)
    found = {"optimizer_states": [_optimizer_state(checkpoint, tensors)]} if optimizer else {}
    return found | {"state_dict": {name: value for name, value in tensors.items() if not name.startswith(_OPTIMIZER)}}


def _load(path: Path, tensors: dict[str, Tensor], *, alone: bool) -> None:
    try:
        distributed_checkpoint.load(tensors, storage_reader=FileSystemReader(path / _FOLDER), no_dist=alone)  # type: ignore[attr-defined]
    except CheckpointException as error:
        cause = one_line(next(iter(error.failures.values()))[0])
        raise UserError(f"{path} is damaged, or is not of this model: {cause}") from error


def _optimizer_state(checkpoint: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    saved: dict[str, Any] = checkpoint[LAYOUT]["optimizer"]
    for name in (name for name in tensors if name.startswith(_OPTIMIZER)):
        _, number, key = name.split(".", 2)
        saved["state"][int(number)][key] = tensors[name]
    return saved


class _Writer(FileSystemWriter):
    """Raises a disk's error itself, since an error loses its context on its way to the other ranks."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise disk_error_in(error) from None


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in CHECKPOINT_INDEX_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def _index(path: Path) -> dict[str, Any]:
    """torch reads the index as any pickle, so it is first shown to describe only tensors."""
    try:
        with (path / _FOLDER / ".metadata").open("rb") as file:
            return dict(_IndexReader(file).load().state_dict_metadata)
    except (pickle.UnpicklingError, OSError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values: {error}") from error
