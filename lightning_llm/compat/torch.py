"""The private names of torch that this package uses."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

multiply_each = torch._foreach_mul_
no_torch_function = torch._C._disabled_torch_function_impl
untracked_view = torch.ops.aten._unsafe_view
grouped_product = torch.ops.aten._grouped_mm.default
read_number = torch.ops.aten._local_scalar_dense.default
efficient_attention = torch.ops.aten._efficient_attention_forward
flash_attention = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward

# By module, all that the pickled index of a distributed checkpoint names.
CHECKPOINT_INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    **{module: {"PosixPath"} for module in ("pathlib", "pathlib._local")},
}


def changes_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def is_checkpointing() -> bool:
    """Whether something, such as gradient checkpointing, decides what becomes of the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def as_parameter_of(kind: Any, tensor: torch.Tensor, **attributes: Any) -> torch.nn.Parameter:
    """A frozen parameter of a subclass whose constructor takes `attributes`."""
    parameter: torch.nn.Parameter = kind(tensor, requires_grad=False, **attributes)
    return parameter


def times_changed(tensor: torch.Tensor) -> int:
    """A counter that rises with each change in place."""
    return tensor._version
