"""A sharded checkpoint is a folder: the strategy's own files, and `meta.pt` with all that an ordinary one has besides.

`meta.pt` is written last, and lists the other files.
"""

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.offload import Releasing

LAYOUT = "lightning_llm_shards"
"""The key of what a checkpoint says of its shards."""
_META = "meta.pt"
_WAY_OUT = "To start a new run from its weights, export it and give that folder as model."


def write_meta(folder: Path, checkpoint: Mapping[str, Any], layout: Mapping[str, Any]) -> None:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / _META)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    rest = {name: value for name, value in checkpoint.items() if name != "optimizer_states"}
    write_tensors(rest | {LAYOUT: {**layout, "files": sizes}}, folder / _META, rest["state_dict"].values())


def write_tensors(value: object, path: Path, offloaded: Iterable[torch.Tensor] = ()) -> None:
    """`torch.save` into an open file. Given a name instead, torch would not say why a write fails."""
    with Releasing(path, offloaded) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            raise disk_error_in(error) from None


def disk_error_in(error: BaseException) -> BaseException:
    """The OSError behind an error of torch's, which reports a full disk as a position that it did not expect."""
    return error.__context__ if isinstance(error.__context__, OSError) else error


def read_meta(path: Path) -> dict[str, Any]:
    """A checkpoint file, or a folder's `meta.pt`. Reading it runs no code, and its tensors stay on disk until used."""
    try:
        found = torch.load(path / _META if path.is_dir() else path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, FileNotFoundError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values.") from error
    if not isinstance(found, dict):
        raise UserError(f"{path} is not a checkpoint.")
    return found


def is_whole(path: Path) -> bool:
    """Whether a checkpoint was written to its end. `torch.save` writes a zip file, whose directory comes last."""
    if not path.is_dir():
        return zipfile.is_zipfile(path)
    # Lightning's own DeepSpeed strategy, under a module that is not ours, writes this file last.
    if (path / "latest").is_file():
        return True
    if not zipfile.is_zipfile(path / _META):
        return False
    files = read_meta(path).get(LAYOUT, {}).get("files", {})
    return all((path / name).is_file() and (path / name).stat().st_size == size for name, size in files.items())


def require_resumable(layout: Mapping[str, Any] | None, *, under_zero: bool) -> None:
    """Refuse a change to or from ZeRO, whose optimiser state is in flat slices that no other strategy has."""
    if (layout is not None and layout["kind"] == "ZeRO") != under_zero:
        was, now = ("without", "with") if under_zero else ("with", "without")
        raise UserError(
            f"This run was started {was} DeepSpeed, and cannot resume {now} it. Change the strategy back. {_WAY_OUT}"
        )


def refuse_resume(reason: str, way_out: str) -> UserError:
    return UserError(f"This run cannot resume from its checkpoint: {reason}. {way_out}. {_WAY_OUT}")
