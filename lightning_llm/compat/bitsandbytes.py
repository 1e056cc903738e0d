"""bitsandbytes' weights, layers and optimiser, as training needs them. Importing this file imports the library.

Its own layers compute something else in evaluation than in training. `Linear4bit` repacks its weight on some CPUs,
after which no backward pass is right. `Linear8bitLt` rounds its input, by columns that all sequences of a batch decide
together. The subclasses here are exactly a linear layer with rounded weights, in the precision of autocast.
"""

from copy import copy
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_llm.compat.torch import as_parameter_of

bnb: Any = bitsandbytes


def quantized(weight: Tensor, kind: str) -> nn.Parameter:
    """NF4 with a scale for 64 weights, itself in 8 bits; or 8-bit integers with a scale for each row."""
    weight = weight.detach().contiguous()
    if kind == "8bit":
        rounded, scales, _ = bnb.functional.int8_vectorwise_quant(weight.flatten(0, -2).float())
        return as_parameter_of(bnb.nn.Int8Params, rounded.view(weight.shape), SCB=scales)
    settings = {"blocksize": 64, "compress_statistics": True, "quant_type": "nf4"}
    packed, state = bnb.functional.quantize_4bit(weight, **settings)
    return as_parameter_of(bnb.nn.Params4bit, packed, quant_state=state, bnb_quantized=True, **settings)


def dequantized(weight: Any, dtype: torch.dtype) -> Tensor:
    if weight.dtype == torch.int8:
        weight.SCB = weight.SCB.to(weight.device)
        whole: Tensor = weight.detach().float().mul_((weight.SCB / 127).view(*weight.shape[:-1], 1))
    else:
        (state := copy(_state_of(weight))).dtype = dtype
        whole = bnb.functional.dequantize_4bit(weight.detach(), state)
    return whole.to(dtype)


def layer_with(weight: nn.Parameter, bias: nn.Parameter | None, like: nn.Module) -> nn.Module:
    """The layer around a `quantized` weight. As transformers does, it remembers the class that it replaces."""
    outputs, inputs = weight.shape if weight.dtype == torch.int8 else _state_of(weight).shape
    with torch.device("meta"):
        is_8bit = weight.dtype == torch.int8
        layer = Linear8bitLt(inputs, outputs, has_fp16_weights=False) if is_8bit else Linear4bit(inputs, outputs)
    layer.weight, layer.bias, layer.source_cls = weight, bias, type(like)
    trained_as_before: nn.Module = layer.train(like.training)
    return trained_as_before


def adopt(layer: Any) -> None:
    """Make one of bitsandbytes' own layers compute as ours do. It keeps its weights, and saves them as before."""
    if isinstance(layer, bnb.nn.Linear8bitLt):
        # Its first pass moves the scales out of the weight.
        layer.weight.SCB = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        layer.weight.CB = layer.state.CB = layer.state.SCB = None
        layer.__class__ = Linear8bitLt
    elif isinstance(layer, bnb.nn.Linear4bit):
        # This undoes the repacking for a CPU, if the layer has been evaluated on one.
        layer.state_dict()
        # Bytes that are stored as floats would be cast with the other weights.
        layer.weight.data, layer.quant_state = layer.weight.data.view(torch.uint8), None
        layer.__class__ = Linear4bit


def _state_of(weight: Any) -> Any:
    weight.quant_state.to(weight.device)
    return weight.quant_state


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    outputs: Tensor = _Product.apply(inputs.to(dtype), layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


class _Product(torch.autograd.Function):
    """It keeps neither its input nor the whole weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any) -> Any:
        ctx.weight = weight
        if weight.dtype == torch.int8 or not inputs.is_cuda:
            return functional.linear(inputs, dequantized(weight, inputs.dtype))
        # For a few rows, as in sampling, this kernel never writes the whole weight.
        return bnb.matmul_4bit(inputs, weight.detach(), _state_of(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ dequantized(ctx.weight, upstream.dtype), None


class Linear4bit(bnb.nn.Linear4bit):  # type: ignore[misc]
    forward = _forward


class Linear8bitLt(bnb.nn.Linear8bitLt):  # type: ignore[misc]
    forward = _forward


class AdamW8bit(bnb.optim.AdamW8bit):  # type: ignore[misc]
    """A group with `optim_bits` of 32 keeps its moments in float32."""

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config(gindex, pindex, group)
        return config | {"optim_bits": group.get("optim_bits", config["optim_bits"])}
