"""A simulated accelerator: torch's `PrivateUse1` device, whose memory is the host's and whose kernels are the CPU's.

It has a GPU's rules and none of its speed. A tensor on the wrong device is an error, as is a copy from another stream
that nothing has waited for. It records each time that the host would have to wait for a GPU, and the dtype of each
matrix product. `install` cannot be undone, so it belongs in a process of its own.
"""

import contextlib
import ctypes
import traceback
import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.simulated import autocast, flash

NAME = "simulated"
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
# They only describe memory, so the CPU's kernel serves any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
# The result is a number on the host, or its shape depends on the values.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
_WHOLE = ["convolution", "convolution_backward", "_grouped_mm", "native_layer_norm", "native_group_norm"]


class Product(NamedTuple):
    dtype: torch.dtype
    smallest_side: int
    where: str


class Log:
    """What the device has seen. `waits` says where the host read a value, or made a copy that blocks."""

    def __init__(self):
        self.waits, self.products, self.casts, self.kernel_calls, self.copies_ahead = [], [], [], 0, 0

    def wait(self, cause):
        self.waits.append(f"{cause} at {_caller()}")


log = Log()


def _caller():
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if "/torch/" not in file and "/simulated/" not in file:
            return f"{'/'.join(file.split('/')[-2:])}:{line}"
    return "the backward pass"


class Stream:
    def __init__(self, device=None):
        self.copied = []

    def wait_stream(self, other):
        for storage in other.copied:
            storage.in_flight = False
        log.copies_ahead += len(other.copied)
        other.copied = []


class Module:
    """What `torch.cuda` is to a GPU."""

    Stream = Stream
    name = "NVIDIA H100 80GB HBM3"
    has_bfloat16 = True
    capacity = float("inf")

    def __init__(self):
        self._main = self._current = Stream()
        self._allocated = self._peak = 0
        self.manual_seed_all(0)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before

    def allocate(self, storage):
        if self._allocated + storage.nbytes() > self.capacity:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        self._allocated += storage.nbytes()
        self._peak = max(self._peak, self._allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self._allocated -= size

    def reset_peak_memory_stats(self, device=None):
        self._peak = self._allocated

    def max_memory_allocated(self, device=None):
        return self._peak

    def current_stream(self, device=None):
        return self._current

    def get_device_name(self, device=None):
        return self.name

    def is_bf16_supported(self, including_emulation=True):
        return self.has_bfloat16 or including_emulation

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return self._random.clone()

    def set_rng_state(self, state, device=None):
        self._random = state.clone()

    def manual_seed_all(self, seed):
        """As on a GPU, a seed gives other numbers than it does on the host."""
        self._random = torch.Generator().manual_seed(seed ^ 1).get_state()

    @contextlib.contextmanager
    def drawing(self):
        hosts = torch.get_rng_state()
        torch.set_rng_state(self._random)
        yield
        self._random = torch.get_rng_state()
        torch.set_rng_state(hosts)

    def _yes(self, *_):
        return True

    def _nothing(self, *_):
        return 0

    is_available = is_initialized = device_count = _yes
    current_device = set_device = _is_in_bad_fork = synchronize = empty_cache = _nothing


module = Module()


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_device(tensor):
    """The same memory, labelled as the device's in a DLPack description."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    ctypes.c_int32.from_address(pointer + ctypes.sizeof(ctypes.c_void_p)).value = _DLPACK_EXTENSION_DEVICE
    result = torch._C._from_dlpack(capsule)
    module.allocate(result.untyped_storage())
    return result


def _on_host(tensor):
    storage = tensor.untyped_storage()
    assert not getattr(storage, "in_flight", False), "a tensor is used before its copy has been waited for"
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _take_over(tensor, host):
    new = _on_device(host)
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, new.untyped_storage(), 0, new.shape, new.stride())


def _inspect(name, args, kwargs):
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    for tensor in (tensor for tensor in tensors if not _is_ours(tensor) and tensor.ndim):
        assert any(tensor is index for index in indices), f"{name} got tensors on the host and on the device"
        log.wait("an index from the host")
    if name in _READS or any(index.dtype == torch.bool for index in indices):
        log.wait(name)
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        log.wait(name)
    if name in _PRODUCTS:
        left, right = args[1:3] if "add" in name else args[:2]
        log.products.append(Product(left.dtype, min(*left.shape[-2:], right.shape[-1]), _caller()))


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    _inspect(name, args, kwargs)
    views = {}

    def down(value):
        if _is_ours(value):
            view = _on_host(value)
            views[id(view)] = value, view
            return view
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def up(value):
        if id(value) not in views:
            return _on_device(value) if isinstance(value, torch.Tensor) else value
        original, view = views[id(value)]
        if original.shape != view.shape:
            _take_over(original, view)
        return original

    args, kwargs = pytree.tree_map(down, (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with torch.autocast("cpu", enabled=False), module.drawing() if draws else contextlib.nullcontext():
        if name == "histc":  # The CPU's takes no integers.
            return up(op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype))
        return pytree.tree_map(up, op(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    if not _is_ours(target):
        log.wait("a copy to the host")
    elif not _is_ours(source) and not (non_blocking and source.is_pinned()) and source.numel():
        log.wait("a copy from the host that blocks")
    elif _is_ours(source) and source.dtype != target.dtype:
        log.casts.append(source.data_ptr())
    with torch.inference_mode():
        (_on_host(target) if _is_ours(target) else target).copy_(_on_host(source) if _is_ours(source) else source)
    if module._current is not module._main:
        target.untyped_storage().in_flight = True
        module._current.copied.append(target.untyped_storage())
    return target


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _take_over(tensor, _on_host(tensor).clone().resize_(size))
    return tensor


def _pin(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _kernels():
    """A kernel for each operation that the CPU has its own for. torch composes the rest from those, as for a GPU."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    own = [name[len("aten::") :] for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")]
    kernels = {}
    for name in [*own, *_WHOLE]:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        kernels[name] = partial(op.redispatch, _CPU) if packet in _VIEWS else partial(_run, op)
    del kernels["_fused_sdp_choice"]
    return kernels | {"_copy_from": _copy, "resize_": _resize}


def _attend(kernel, *args, **kwargs):
    log.kernel_calls += 1
    assert all(_is_ours(value) for value in args if isinstance(value, torch.Tensor))
    args, kwargs = pytree.tree_map_only(torch.Tensor, _on_host, (args, kwargs))
    with module.drawing():
        return pytree.tree_map_only(torch.Tensor, _on_device, kernel(*args, **kwargs))


_libraries = []


def install():
    _setup_privateuseone_for_python_backend(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    _libraries.extend([library, autocast.register(library, NAME)])
    for name, kernel in _kernels().items():
        library.impl(name, kernel, "PrivateUse1")
    for name, kernel in flash.KERNELS.items():
        library.impl(name, partial(_attend, kernel), "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("scaled_dot_product_attention", flash.written_out, key)
    # Pinned memory, generators and streams need C++ that a backend in Python cannot bring.
    torch.Tensor.pin_memory = _pin
    torch.Tensor.is_pinned = lambda tensor: getattr(tensor.untyped_storage(), "pinned", False)
    torch.Tensor.record_stream = lambda tensor, stream: None
    generator = torch.Generator
    torch.Generator = type("Generator", (generator,), {"__new__": lambda cls, device=None: generator()})
    # Moving a model keeps its tied weights tied, as it does on a GPU.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)
