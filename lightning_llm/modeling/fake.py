"""Fake tensors: they have shapes and no values, so the real step of a large model runs in seconds and in no memory.

torch's own are a subclass, which a quantised weight cannot also be, and are too slow for 80 layers. These are plain
tensors on the host that all lie on one read-only stretch of zeros. An operation on one only works out its result's
shape. Small tensors that come from no fake one stay real, so a batch's lengths and indices steer the step as ever.
"""

import math
import mmap
import sys
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_llm.compat.torch import (
    TorchDispatchMode,
    changes_arguments,
    grouped_product,
    read_number,
    tree_leaves,
    tree_map_only,
    untracked_view,
)
from lightning_llm.errors import UserError, one_line

aten = torch.ops.aten
_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 1 << 16, 1 << 24
_FACTORIES = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.rand, aten.randn}
_READ_ONLY = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE, "prot": mmap.PROT_READ}
_current: ContextVar["FakeTensors | None"] = ContextVar("fake_tensors", default=None)


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Argument(NamedTuple):
    """A result that is one of the operation's own tensors."""

    place: int


class _Allocation(NamedTuple):
    size: int
    number: int
    watch: object


class FakeTensors(TorchDispatchMode):
    """Counts the bytes of all tensors that are made within it, fake or real.

    No value can be read. `any` is false, every other question is answered with yes, and a number is zero.
    """

    def __init__(self, as_on_gpu: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.as_on_gpu = as_on_gpu
        self.live = self.peak = self._made = self._made_at_peak = 0
        self._allocations: dict[int, _Allocation] = {}
        self._addresses: set[int] = set()
        self._results: dict[Hashable, Any] = {}

    def reset_peak(self) -> None:
        self.peak, self._made_at_peak = self.live, self._made

    def was_there_at_peak(self, tensor: Tensor) -> bool:
        found = self._allocations.get(id(tensor.untyped_storage()))
        return found is not None and found.number <= self._made_at_peak

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _only_describes(op):
            return op(*args, **kwargs)
        tensors: list[Tensor] = []
        key = op, _described(args, tensors), _described(list(kwargs.items()), tensors)
        if any(map(self._is_fake, tensors)) or (op.overloadpacket in _FACTORIES and _is_large(args[0], kwargs)):
            result = self._faked(key, op, args, kwargs, tensors)
        else:
            result = op(*args, **kwargs)
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, Tensor) and each.is_cpu and not any(each is given for given in tensors):
                self._count(each.untyped_storage())
        return result

    def _is_fake(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._addresses

    def _faked(self, key: Hashable, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if op in (aten.equal.default, aten.allclose.default):
            return True
        if op is read_number:
            return True if args[0].dtype == torch.bool else op(*args)
        if op is aten.any.default:
            return torch.tensor(False)
        if (result := self._results.get(key, self)) is self:
            try:
                result = self._results[key] = _shapes_of_result(op, args, kwargs)
            except RuntimeError as error:
                result = self._shapes_on_zeros(op, args, kwargs, tensors, error)
        many = isinstance(result, list | tuple) and not isinstance(result, _Shape | _Argument)
        return type(result)(self._made_of(each, tensors) for each in result) if many else self._made_of(result, tensors)

    def _shapes_on_zeros(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], error: Exception) -> Any:
        """Where torch cannot tell a shape, the operation runs. That is wrong if fake indices or masks decide it."""
        if changes_arguments(op) or any(self._is_fake(each) and not each.is_floating_point() for each in tensors):
            raise UserError(f"The step cannot be traced, since {op} needs real values: {one_line(error)}") from error
        return tree_map_only(Tensor, _shape_of, op(*args, **kwargs))

    def _made_of(self, result: Any, tensors: list[Tensor]) -> Any:
        if not isinstance(result, _Shape):
            return tensors[result.place] if isinstance(result, _Argument) else result
        if 0 in result.size:
            return torch.empty_strided(result.size, result.stride, dtype=result.dtype, device="cpu")
        count = 1 + sum((size - 1) * stride for size, stride in zip(result.size, result.stride, strict=True))
        zeros = _zeros(max(30, (count * result.dtype.itemsize).bit_length()))
        tensor = torch.frombuffer(zeros, dtype=result.dtype, count=count)
        self._addresses.add(tensor.data_ptr())
        return tensor.as_strided_(result.size, result.stride)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._allocations:
            self._made, self.live = self._made + 1, self.live + (size := storage.nbytes())
            self._allocations[key] = _Allocation(size, self._made, weakref.ref(storage, partial(self._free, key)))
            if self.live > self.peak:
                self.reset_peak()

    def _free(self, key: int, _: object) -> None:
        self.live -= self._allocations.pop(key).size


@contextmanager
def faking(as_on_gpu: bool) -> Iterator[FakeTensors]:
    """Within the block no weights are read. Nothing that is made there may be changed after it."""
    token = _current.set(mode := FakeTensors(as_on_gpu))
    try:
        with warnings.catch_warnings(), mode:
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            yield mode
    finally:
        _current.reset(token)


def is_faking() -> bool:
    return _current.get() is not None


def stands_for_gpu() -> bool:
    """Whether the host's tensors are fake ones of a GPU, so that they should take its ways and its chunks."""
    return (mode := _current.get()) is not None and mode.as_on_gpu


@cache
def _zeros(bits: int) -> mmap.mmap:
    return mmap.mmap(-1, 1 << bits, **_READ_ONLY)


@cache
def _only_describes(op: Any) -> bool:
    return op.is_view or op is untracked_view.default or torch.Tag.inplace_view in op.tags


def _is_large(size: list[int], options: dict[str, Any]) -> bool:
    is_float = (options.get("dtype") or torch.float32).is_floating_point
    is_host = torch.device(options.get("device") or "cpu").type == "cpu"
    return is_host and math.prod(size) > (_MOST_REAL_FLOATS if is_float else _MOST_REAL_INTEGERS)


def _described(values: Any, tensors: list[Tensor]) -> Hashable:
    """All of `values` that decides a result's shape. Their tensors are added to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(_described(value, tensors))
        else:
            # 1, 1.0 and True are equal, but promote to other dtypes.
            parts.append((type(value), value))
    return tuple(parts)


def _shape_of(tensor: Tensor) -> _Shape:
    return _Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _shapes_of_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(tensor: Tensor) -> Tensor:
        # torch knows the shape of the grouped product only in the dtype that a GPU's kernel takes.
        dtype = torch.bfloat16 if op is grouped_product and tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")

    def described(tensor: Tensor) -> _Shape | _Argument:
        if id(tensor) in places:
            return _Argument(places[id(tensor)])
        return _shape_of(tensor.to(args[0].dtype) if op is grouped_product else tensor)

    given, options = tree_map_only(Tensor, on_meta, (args, kwargs))
    leaves = (leaf for leaf in tree_leaves((given, options)) if isinstance(leaf, Tensor))
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    options |= {"device": torch.device("meta")} if "device" in options else {}
    return tree_map_only(Tensor, described, op(*given, **options))
