"""Disk offload: one process builds, merges or saves a model that is larger than its memory.

Each large tensor is moved into a file of its own and mapped from there. It stays an ordinary tensor, so transformers
and peft load, draw, convert and merge exactly the weights that they otherwise would. The files have no names, and are
gone with their tensors or with the process, however that ends.
"""

import ctypes
import io
import json
import mmap
import os
import platform
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_llm.compat.torch import TorchDispatchMode, tree_leaves, tree_map_only
from lightning_llm.compat.transformers import writing_weights_with
from lightning_llm.errors import UserError

_SMALLEST = 256 * 1024
_MADV_PAGEOUT = 21


@contextmanager
def offloaded(folder: Path) -> Iterator[None]:
    """Within the block this thread keeps its large tensors on the disk of `folder`, but for those in use."""
    with (
        # transformers would read the weights in other threads, and all of them ahead.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        writing_weights_with(_save_in_turn),
        register_module_parameter_registration_hook(_own_copy),
        _Offload(folder),
    ):
        yield


def release(tensor: Tensor) -> None:
    """Give back the memory of a tensor that a file holds too. It is read again when it is used."""
    if not _is_large(tensor):
        return
    storage = tensor.untyped_storage()
    # Only a shared mapping is sure to keep its content. Of any other memory the system takes what it safely can.
    advice = _MADV_PAGEOUT if storage.filename is None else mmap.MADV_DONTNEED
    start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
    size = storage.data_ptr() + storage.nbytes() - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


class Releasing(io.BufferedWriter):
    """A file for `torch.save`, which releases each of `tensors` once it is written."""

    def __init__(self, path: Path, tensors: Iterable[Tensor]) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._tensors = {tensor.data_ptr(): tensor for tensor in tensors if _is_large(tensor)}
        self._under_way = torch.empty(0)

    def write(self, content: Any) -> int:
        release(self._under_way)
        self._under_way = self._tensors.get(np.frombuffer(content, np.uint8).ctypes.data, self._under_way)
        return super().write(content)


class _Offload(TorchDispatchMode):
    def __init__(self, folder: Path) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._folder = folder

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.is_view:
            return result
        used = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor) and _is_large(value)]
        for tensor in used:
            release(tensor)
        known = {tensor.untyped_storage().data_ptr() for tensor in used}

        def is_new(value: object) -> bool:
            return isinstance(value, Tensor) and _is_large(value) and value.untyped_storage().data_ptr() not in known

        return tree_map_only(is_new, self._to_disk, result)

    def _to_disk(self, tensor: Tensor) -> Tensor:
        # glibc would keep the memory of the tensors before this one, between the small objects that outlive them.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        storage = tensor.untyped_storage()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # Written and not copied into the mapping, where a full disk would be a bus error.
                file.write(_bytes_at(storage.data_ptr(), storage.nbytes()))
                file.flush()
                mapped: Any = UntypedStorage.from_file(f"/dev/fd/{file.fileno()}", True, storage.nbytes())
        except OSError as error:
            raise UserError(
                f"The whole model of a sharded run is kept on the disk of {self._folder}, which cannot be written: "
                f"{error.strerror}. Make room, and start again."
            ) from error
        return tensor.new_empty(0).set_(mapped, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_large(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.untyped_storage().nbytes() >= _SMALLEST


def _own_copy(_: nn.Module, __: str, weight: nn.Parameter | None) -> None:
    """Offload a new weight that is a private mapping of its model's file, since a change would go into memory."""
    if weight is not None and _is_large(weight) and weight.untyped_storage().filename is None:
        weight.data = weight.data.clone()


def _bytes_at(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _save_in_turn(tensors: Mapping[str, Tensor], path: str, metadata: dict[str, str]) -> None:
    """As safetensors' `save_file`, which has all of a file's tensors in memory by the time it returns."""
    # With the widest first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in ordered:
        empty = json.loads(safetensors.torch.save({name: torch.empty(0, dtype=tensor.dtype)})[8:])[name]
        header[name] = {"dtype": empty["dtype"], "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            on_host = tensor.cpu()
            file.write(_bytes_at(on_host.data_ptr(), on_host.nbytes))
            release(on_host)
