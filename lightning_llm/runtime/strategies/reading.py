"""Any strategy's checkpoint, read by one process as an ordinary one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_llm.runtime.strategies import fsdp_files, zero_files
from lightning_llm.runtime.strategies.folder import LAYOUT, read_meta, require_resumable


def read_whole(path: Path, optimizer: bool = False) -> dict[str, Any]:
    checkpoint = read_meta(path)
    if (layout := checkpoint.get(LAYOUT)) is None:
        return checkpoint
    if optimizer:
        require_resumable(layout, under_zero=False)
    if layout["kind"] == "ZeRO":
        shards = {"state_dict": zero_files.load_whole(path, layout["trained"])}
    else:
        shards = fsdp_files.load_whole(path, checkpoint, optimizer)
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
