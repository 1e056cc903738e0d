"""Matrix products in the precision that was asked for, where autocast and TF32 alone would give another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lightning_llm.modeling.state import overridden
from lightning_llm.modeling.transfer import on_host


def product_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """The dtype in which a linear layer computes just now, if its weight has the dtype `otherwise`."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def holds_experts(module: nn.Module) -> bool:
    """Whether the module's own weights are those of several experts, stacked."""
    return "Experts" in type(module).__name__ and hasattr(module, "down_proj")


def is_rotary(module: nn.Module) -> bool:
    return any("inv_freq" in name for name, _ in module.named_buffers(recurse=False))


def with_right_products(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` of experts or of a rotary embedding, with its products in the right precision."""
    with _RightProducts():
        return forward(*args, **kwargs)


class _RightProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if "grouped_mm" in name and _is_aligned(args[1]):
            # Autocast does not know this product, which is most of a mixture's arithmetic.
            dtype = product_dtype(args[1].device, args[1].dtype)
            args = (args[0].to(dtype), args[1].to(dtype), *args[2:])
        elif name in ("matmul", "__matmul__") and args[0].shape[-1] == 1 and min(args[0].ndim, args[1].ndim) > 1:
            # Frequencies times positions. TF32 would round a position above 2,048 to its neighbour.
            return args[0] * args[1]
        elif name == "max" and len(args) == 1 and not kwargs and not args[0].is_floating_point():
            # Frequencies that follow the length ask for the largest position, which the host knows.
            return on_host(args[0]).max()
        return func(*args, **kwargs or {})


def _is_aligned(weights: Tensor) -> bool:
    """Whether the grouped product takes these weights in half precision: rows must be a multiple of 16 bytes."""
    return all(size % 8 == 0 for size in weights.shape[1:])


@contextmanager
def cast_once(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block autocast casts no weight a second time, as it otherwise would for every token."""
    if not torch.is_autocast_enabled(device.type):
        yield
        return
    dtype, casts = torch.get_autocast_dtype(device.type), []
    for module in (m for m in model.modules() if isinstance(m, nn.Linear | Conv1D) or holds_experts(m)):
        own = module.named_parameters(recurse=False)
        casts += [(module, name, weight.detach().to(dtype)) for name, weight in own if weight.is_floating_point()]
    # Autocast's cache serves the rest, such as routers. That takes no frozen weight, and Lightning turns it off.
    with overridden(casts), torch.autocast(device.type, dtype, cache_enabled=True):
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """SDPA prefers cuDNN on recent GPUs, which makes a new plan for each length that it meets."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
