"""The part of CUDA's autocast that these models meet. As on a GPU, it leaves out the grouped product of experts."""

from functools import partial

import torch
from torch.utils import _pytree as pytree

_HALF = "mm addmm bmm baddbmm matmul linear einsum conv1d conv2d conv3d scaled_dot_product_attention"
_FLOAT32 = "layer_norm group_norm exp expm1 log log1p rsqrt softplus pow.Tensor_Scalar nll_loss kl_div"
_FLOAT32 += " softmax.int log_softmax.int sum sum.dim_IntList cumsum"
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _casting(op, device_type, dtype, /, *args, **kwargs):
    def cast(tensor):
        fits = tensor.device.type == device_type and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(device_type)) if fits else tensor

    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def register(library, device_type):
    for names, dtype in ((_HALF, None), (_FLOAT32, torch.float32)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(_casting, op, device_type, dtype), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return others
