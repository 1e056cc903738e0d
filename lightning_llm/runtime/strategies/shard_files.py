"""The trained weights and the optimiser's state in a sharded checkpoint, which one process can also read whole.

FSDP's are a torch distributed checkpoint, and ZeRO's are DeepSpeed's own files.
"""

import io
import os
import pickle
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch
from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from lightning_llm.compat.deepspeed import saving_with
from lightning_llm.compat.torch import CHECKPOINT_INDEX_NAMES
from lightning_llm.errors import UserError, import_extra, one_line
from lightning_llm.runtime.distributed import of_all_ranks
from lightning_llm.runtime.strategies.folder import LAYOUT, disk_error_in, read_meta, require_resumable, write_tensors

_FSDP_FOLDER = "fsdp"
_OPTIMIZER = "optimizer."
ZERO_TAG = "zero"
_ZERO_RECORDS = (
    "deepspeed.runtime.fp16.loss_scaler:LossScaler",
    "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler",
    "deepspeed.runtime.zero.config:ZeroStageEnum",
    "deepspeed.utils.tensor_fragment:fragment_address",
)


def read_whole(path: Path, optimizer: bool = False) -> dict[str, Any]:
    """Any strategy's checkpoint as an ordinary one."""
    checkpoint = read_meta(path)
    if (layout := checkpoint.get(LAYOUT)) is None:
        return checkpoint
    if optimizer:
        require_resumable(layout, under_zero=False)
    if layout["kind"] == "ZeRO":
        shards = {"state_dict": _whole_of_zero(path, layout["trained"])}
    else:
        shards = _whole_of_fsdp(path, checkpoint, optimizer)
    trained = shards["state_dict"]
    weights = checkpoint["state_dict"] | trained | {name: trained[first] for name, first in layout["ties"].items()}
    return {name: value for name, value in checkpoint.items() if name != LAYOUT} | shards | {"state_dict": weights}


@contextmanager
def as_one_file(given: Any) -> Iterator[Any]:
    """What `torch.load` can read: for a folder of shards, a temporary file of its weights."""
    if not (isinstance(given, str | Path) and Path(given).is_dir()):
        yield given
        return
    with tempfile.TemporaryFile() as file:
        torch.save(read_whole(Path(given)), file)
        file.seek(0)
        yield file


class AnyCheckpointIO(TorchCheckpointIO):
    """Lets a strategy that does not shard read a sharded checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path).is_dir():
            return read_whole(Path(path), optimizer=self._trainer.state.fn == "fit")
        return super().load_checkpoint(path, *args, **kwargs)


def save_fsdp(folder: Path, weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Write the weights and the optimiser's tensors, and return the rest of its state, which is plain."""
    tensors = {name: weight.detach() for name, weight in weights.items()}
    plain: dict[int, dict[str, Any]] = {}
    for number, state in optimizer["state"].items():
        plain[number] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        tensors |= {f"{_OPTIMIZER}{number}.{key}": state[key] for key in state.keys() - plain[number].keys()}
    try:
        distributed_checkpoint.save(tensors, storage_writer=_Writer(folder / _FSDP_FOLDER))  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error
    return {"optimizer": {"state": plain, "param_groups": optimizer["param_groups"]}}


def load_fsdp(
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


def _whole_of_fsdp(path: Path, checkpoint: Mapping[str, Any], optimizer: bool) -> dict[str, Any]:
    """For one process: a `state_dict` of the trained weights, and if asked for, the `optimizer_states`."""
    wanted = {name: saved for name, saved in _index(path).items() if optimizer or not name.startswith(_OPTIMIZER)}
    tensors = {name: torch.empty(saved.size, dtype=saved.properties.dtype) for name, saved in wanted.items()}
    with warnings.catch_warnings(action="ignore"):
        _load(path, tensors, alone=True)
    found = {"optimizer_states": [_optimizer_state(checkpoint, tensors)]} if optimizer else {}
    return found | {"state_dict": {name: value for name, value in tensors.items() if not name.startswith(_OPTIMIZER)}}


def _load(path: Path, tensors: dict[str, Tensor], *, alone: bool) -> None:
    try:
        distributed_checkpoint.load(tensors, storage_reader=FileSystemReader(path / _FSDP_FOLDER), no_dist=alone)  # type: ignore[attr-defined]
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
        with (path / _FSDP_FOLDER / ".metadata").open("rb") as file:
            return dict(_IndexReader(file).load().state_dict_metadata)
    except (pickle.UnpicklingError, OSError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values: {error}") from error


def deepspeed(part: str = "") -> Any:
    return import_extra(f"deepspeed.{part}".rstrip("."), "deepspeed", "ZeRO")


@contextmanager
def reading_zero(path: Path) -> Iterator[None]:
    """DeepSpeed lets its files run code as they load, and talks as it reads them. Within this block it does neither."""
    deepspeed()
    try:
        with (
            patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            torch.serialization.safe_globals([resolve_name(name) for name in _ZERO_RECORDS]),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values.") from error


def save_zero(engine: Any, folder: Path) -> None:
    """A write that fails on one rank is raised on all, once the engine is past the barriers where they would wait."""
    own: list[OSError] = []

    def write(state_dict: object, path: str) -> None:
        try:
            write_tensors(state_dict, Path(path))
        except OSError as error:
            own.append(error)

    with saving_with(engine, write):
        engine.save_checkpoint(str(folder), ZERO_TAG, save_latest=False, exclude_frozen_parameters=True)
    gathered = of_all_ranks(own, torch.distributed.get_world_size())
    for error in (error for of_rank in gathered for error in of_rank):
        raise error


def _whole_of_zero(path: Path, names: Sequence[str]) -> dict[str, Tensor]:
    """The trained weights, in float32."""
    with reading_zero(path):
        consolidate = deepspeed("utils.zero_to_fp32").get_fp32_state_dict_from_zero_checkpoint
        found = consolidate(str(path), ZERO_TAG, exclude_frozen_parameters=True)
    return {name: found[name].detach() for name in names}


def make_universal(path: Path, folder: Path) -> None:
    """Write into `folder` the form that loads on any number of ranks."""
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    with reading_zero(path):
        arguments = Namespace(
            input_folder=str(path / ZERO_TAG), output_folder=str(folder / ZERO_TAG), **workers, **options
        )
        deepspeed("checkpoint.ds_to_universal").main(arguments)
