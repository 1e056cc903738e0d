"""ZeRO's part of a checkpoint: DeepSpeed's own files of trained weights and optimiser state."""

import io
import os
import pickle
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lightning_llm.compat.deepspeed import saving_with
from lightning_llm.errors import UserError, import_extra
from lightning_llm.runtime.distributed import of_all_ranks
from lightning_llm.runtime.strategies.folder import write_tensors

TAG = "zero"
_RECORDS = (
    "deepspeed.runtime.fp16.loss_scaler:LossScaler",
    "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler",
    "deepspeed.runtime.zero.config:ZeroStageEnum",
    "deepspeed.utils.tensor_fragment:fragment_address",
)


def deepspeed(part: str = "") -> Any:
    return import_extra(f"deepspeed.{part}".rstrip("."), "deepspeed", "ZeRO")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """DeepSpeed lets its files run code as they load, and talks as it reads them. Within this block it does neither."""
    deepspeed()
    try:
        with (
            patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            torch.serialization.safe_globals([resolve_name(name) for name in _RECORDS]),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values.") from error


def save(engine: Any, folder: Path) -> None:
    """A write that fails on one rank is raised on all, once the engine is past the barriers where they would wait."""
    own: list[OSError] = []

    def write(state_dict: object, path: str) -> None:
        try:
            write_tensors(state_dict, Path(path))
        except OSError as error:
            own.append(error)

    with saving_with(engine, write):
        engine.save_checkpoint(str(folder), TAG, save_latest=False, exclude_frozen_parameters=True)
    gathered = of_all_ranks(own, torch.distributed.get_world_size())
    for error in (error for of_rank in gathered for error in of_rank):
        raise error


def load_whole(path: Path, names: Sequence[str]) -> dict[str, Tensor]:
    """The trained weights, in float32."""
    with reading(path):
        consolidate = deepspeed("utils.zero_to_fp32").get_fp32_state_dict_from_zero_checkpoint
        found = consolidate(str(path), TAG, exclude_frozen_parameters=True)
    return {name: found[name].detach() for name in names}


def make_universal(path: Path, folder: Path) -> None:
    """Write into `folder` the form that loads on any number of ranks."""
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    with reading(path):
        arguments = Namespace(input_folder=str(path / TAG), output_folder=str(folder / TAG), **workers, **options)
        deepspeed("checkpoint.ds_to_universal").main(arguments)
