"""A frozen base in 4 or 8 bits, through bitsandbytes: the linear layers and the experts of a language model's blocks.

Weights are rounded on the host, so they are the same on any hardware. The embeddings, the head, the norms, routers and
a vision tower stay as they are.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_llm.compat.torch import is_checkpointing
from lightning_llm.compat.transformers import float32_modules, forget_quantizer
from lightning_llm.errors import import_extra
from lightning_llm.modeling.loading.layers import layers_of
from lightning_llm.modeling.precision import holds_experts, product_dtype, with_right_products

Quantization = Literal["4bit", "8bit"]

_KINDS: dict[str, Quantization] = {"Params4bit": "4bit", "Int8Params": "8bit"}
# A router's rounding would choose other experts. Mamba's kernels read the weights of these layers themselves.
_LEFT_WHOLE = r"(.*\.)?(gate|router|shared_expert_gate|dt_proj|x_proj|(mamba|mixer)\.out_proj)(\..*)?"


def kind_of(weight: object) -> Quantization | None:
    """It is known by name, since bitsandbytes need not be installed."""
    return _KINDS.get(type(weight).__name__)


def quantization_of(model: nn.Module) -> Quantization | None:
    return next(filter(None, map(kind_of, model.parameters())), None)


def saved_quantization(config: Any) -> Quantization | None:
    """What a model's config, or its `quantization_config`, asks of bitsandbytes."""
    settings = getattr(config, "quantization_config", config) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    return "4bit" if settings.get("load_in_4bit") else "8bit" if settings.get("load_in_8bit") else None


def shape_of(weight: Any) -> torch.Size:
    """As the model computes with it. Four bits are packed in pairs, and ZeRO-3 leaves an empty tensor in its place."""
    shape: torch.Size = weight.quant_state.shape if kind_of(weight) == "4bit" else weight.shape
    return getattr(weight, "ds_shape", shape)


def library() -> Any:
    """`compat.bitsandbytes`, which only the extra `quantize` can import."""
    import_without_download()
    import_extra("bitsandbytes", "quantize", "A quantised model or optimiser")
    return import_module("lightning_llm.compat.bitsandbytes")


def import_without_download() -> None:
    """Import bitsandbytes, if it is installed, before peft or transformers does.

    On a CPU with bfloat16, its import would download a kernel from the Hub and load it, for a product that is never
    used here. It does without if the package `kernels` seems to be missing.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


def quantize(model: PreTrainedModel, kind: Quantization, trained: Sequence[str] = ()) -> None:
    """In place, a weight at a time. `trained` names modules that stay whole, as peft's `modules_to_save` does."""
    patterns = [_LEFT_WHOLE, *(rf"(.*\.)?{name}(\..*)?" for name in (*trained, *float32_modules(model)))]
    text = model.get_decoder() if "text_config" in model.config.sub_configs else model
    inside = {part for layer in layers_of(text) for part in layer.modules()}
    names = [name for name, part in model.named_modules() if part in inside]
    del inside
    for name in (name for name in names if not any(re.fullmatch(pattern, name) for pattern in patterns)):
        if type(part := model.get_submodule(name)) in (nn.Linear, Conv1D):
            weight = part.weight.T if isinstance(part, Conv1D) else part.weight
            model.set_submodule(name, library().layer_with(library().quantized(weight, kind), part.bias, part))
        elif holds_experts(part):
            _quantize_experts(part, kind)


def adopt(model: nn.Module) -> None:
    """Of a model that transformers has quantised: make its layers compute as those of `quantize` do."""
    for part in model.modules():
        library().adopt(part)


def dequantize(model: nn.Module, dtype: torch.dtype) -> None:
    """In place: plain layers with the rounded weights. Those are made on the host."""

    def whole(weight: Tensor) -> Tensor:
        plain: Tensor = library().dequantized(weight, dtype).cpu()
        return plain

    for name, part in list(model.named_modules()):
        if isinstance(part, nn.Linear) and kind_of(part.weight):
            model.set_submodule(name, _plain_layer(part, whole(part.weight)))
        elif holds_experts(part) and parametrize.is_parametrized(part):
            weights = {key: whole(way.original) for key, way in part.parametrizations.items()}
            # torch's own way to end a parametrization changes the class, which copies of the model share.
            part.__class__ = parametrize.type_before_parametrizations(part)
            del part.parametrizations, part.forward
            for key, weight in weights.items():
                setattr(part, key, nn.Parameter(weight, requires_grad=False))
    forget_quantizer(model)


def cast_floats(model: nn.Module, dtype: torch.dtype, weights: Iterable[nn.Parameter]) -> None:
    """Cast those of `weights` that are not quantised. `model.to` would also round the rotary frequencies."""
    for weight in (weight for weight in weights if weight.is_floating_point() and not kind_of(weight)):
        weight.data = weight.data.to(dtype)
    for part in model.modules():
        if isinstance(part, _Dequantized):
            part.like = part.like.to(dtype)
        elif isinstance(part, PreTrainedModel):
            part.config.dtype = dtype


def narrow(model: nn.Module) -> None:
    """Keep the frozen weights in bfloat16. In float32 a large vocabulary takes as much as all the quantised layers."""
    cast_floats(model, torch.bfloat16, (weight for weight in model.parameters() if not weight.requires_grad))


def scale_names(model: nn.Module, names: Iterable[str], prefix: str = "") -> Iterator[str]:
    """Those of a state dict's `names` that bitsandbytes adds to a layer's weight and bias."""
    layers = {name for name, part in model.named_modules(prefix=prefix) if kind_of(_own_weights(part).get("weight"))}
    for name in names:
        if (found := re.fullmatch(r"(.*)\.(weight\..*|SCB|weight_format)", name)) and found[1] in layers:
            yield name


def _own_weights(part: nn.Module) -> dict[str, Any]:
    return dict(part.named_parameters(recurse=False))


def copy_weights(model: nn.Module, other: nn.Module) -> None:
    """Give `model` the weights of a model of the same build, with their scales if they are quantised."""
    state = other.state_dict()
    scales = set(scale_names(other, state))
    model.load_state_dict({name: value for name, value in state.items() if name not in scales})
    for weight, theirs in zip(model.parameters(), other.parameters(), strict=True):
        if kind_of(weight):
            vars(weight).update(vars(theirs))


class _Dequantized(nn.Module):
    """Gives the stacked weights of experts whole, for as long as they are in use."""

    like: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        # It follows the model when that is cast.
        self.register_buffer("like", torch.zeros(0, dtype=dtype), persistent=False)

    def forward(self, weight: nn.Parameter) -> Tensor:
        whole: Tensor = library().dequantized(weight, product_dtype(weight.device, self.like.dtype))
        return whole


def _quantize_experts(experts: nn.Module, kind: Quantization) -> None:
    for name, weight in _own_weights(experts).items():
        if weight.ndim == 3:
            setattr(experts, name, library().quantized(weight, kind))
            parametrize.register_parametrization(experts, name, _Dequantized(weight.dtype), unsafe=True)
    if parametrize.is_parametrized(experts):
        experts.forward = partial(_recomputing, experts)


def _recomputing(experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Their product would keep the whole weights for the backward pass, so that computes it again."""
    forward = partial(with_right_products, type(experts).forward, experts, *args, **kwargs)
    return forward() if is_checkpointing() or not torch.is_grad_enabled() else checkpoint(forward, use_reentrant=False)


def _plain_layer(layer: nn.Linear, weight: Tensor) -> nn.Module:
    is_transposed = issubclass(getattr(layer, "source_cls", nn.Linear), Conv1D)
    with torch.device("meta"):
        plain: Any = Conv1D(*weight.shape) if is_transposed else nn.Linear(*weight.T.shape)
    plain.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)
    plain.bias = layer.bias
    as_before: nn.Module = plain.train(layer.training)
    return as_before
