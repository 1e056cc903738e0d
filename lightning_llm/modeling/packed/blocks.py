"""Forward passes for common blocks that give the same results, with fewer stored activations and passes over memory.

transformers copies Llama's norm and feed-forward block into most of its decoders, so a block is known by its code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from lightning_llm.compat.peft import is_plain_lora, lora_factors, rows_of, trains_rows
from lightning_llm.compat.torch import is_checkpointing
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.transfer import send


def faster_forward(module: Any) -> Callable[..., Tensor] | None:
    """What can stand in for the module's `forward` just now. One that somebody else has replaced is left alone."""
    if "forward" in vars(module):
        return None
    if _has_forward_of(module, LlamaRMSNorm):
        return partial(_rms_norm, module)
    if _has_forward_of(module, LlamaMLP):
        return partial(_gated_feed_forward, module)
    # ZeRO-3 gathers a layer's weights only when that layer is called.
    if lockstep.is_sharded(module):
        return None
    if is_plain_lora(module) and type(module.base_layer) is nn.Linear:
        return partial(_with_lora, module)
    if trains_rows(module) and not (module.merged or module.disable_adapters):
        return partial(_with_trained_rows, module)
    return None


def _has_forward_of(module: nn.Module, model: type[nn.Module]) -> bool:
    forward = type(module).forward
    if not getattr(forward, "__module__", "").startswith("transformers."):
        return False
    own, theirs = forward.__code__, model.forward.__code__
    return (own.co_code, own.co_names, own.co_consts) == (theirs.co_code, theirs.co_names, theirs.co_consts)


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    if hidden_states.is_cuda and hidden_states.dtype == weight.dtype and weight.ndim == 1:
        return functional.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)
    is_served = hidden_states.dtype == weight.dtype == torch.float32 and weight.ndim == 1
    forward = partial(_RMSNorm.apply, hidden_states, weight, norm.variance_epsilon)
    normed: Tensor = forward() if is_served else type(norm).forward(norm, hidden_states)
    return normed


class _RMSNorm(torch.autograd.Function):
    """torch has a fused kernel for this on a GPU alone. Like that one, it stores its input and nothing of that size."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = states.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = ctx.saved_tensors
        wanted = [*ctx.needs_input_grad[:2], False]
        # LayerNorm's kernel at a mean of zero differs only in that it takes the mean out of the gradient.
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream.contiguous(), states, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        if wanted[0]:
            of_states.addcmul_((upstream * weight).mean(-1, keepdim=True), scale)
        return of_states if wanted[0] else None, of_weight if wanted[1] else None, None


def _gated_feed_forward(block: Any, x: Tensor) -> Tensor:
    """Stores the two projections, and forms the activation and the product again in the backward pass.

    A checkpoint stops once it has all that was to be stored, so the last matrix product is never repeated.
    """
    if not torch.is_grad_enabled() or is_checkpointing():
        output: Tensor = type(block).forward(block, x)
        return output
    is_plain = type(block.down_proj) is nn.Linear and not lockstep.is_sharded(block)
    inside, outside = (block.down_proj, _same) if is_plain else (_same, block.down_proj)

    def gated(gate: Tensor, up: Tensor) -> Tensor:
        return inside(block.act_fn.forward(gate) * up)

    return outside(
        checkpoint(gated, block.gate_proj(x), block.up_proj(x), use_reentrant=False, preserve_rng_state=False)
    )


def _same(states: Tensor) -> Tensor:
    return states


def _with_lora(layer: Any, x: Tensor) -> Tensor:
    """Scales the narrow side of the adapter, and adds its product to the base layer's in place."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    states, up, bias = lora_factors(layer, rows, dropout=True)
    output = functional.linear(
        rows, layer.base_layer.weight, None if bias is None else bias.to(layer.base_layer.weight)
    )
    if states.dtype == output.dtype:
        output.addmm_(states, up.T.to(output.dtype))
    else:
        output = (output + functional.linear(states, up)).to(output.dtype)
    return output.view(*x.shape[:-1], output.shape[-1])


def _with_trained_rows(layer: Any, x: Tensor) -> Tensor:
    """peft copies the whole table to put a few rows into it, and the backward pass then fills one of that size too."""
    table, (rows, values) = layer.base_layer, rows_of(layer, layer.active_adapters)
    is_lookup = type(table) is nn.Embedding and table.max_norm is None and not table.scale_grad_by_freq
    if not (is_lookup and rows and x.numel()):
        # Beside the fused head, the model's own is given no position.
        output: Tensor = type(layer).forward(layer, x) if x.numel() else table(x)
        return output
    numbers = torch.full((table.num_embeddings,), -1).index_copy_(0, torch.tensor(rows), torch.arange(len(rows)))
    slots = send(numbers, x.device)[x]
    padding = rows.index(table.padding_idx) if table.padding_idx in rows else None
    trained = functional.embedding(slots.clamp_min(0), torch.cat(values).to(table.weight), padding)
    return torch.where(slots[..., None] >= 0, trained, table(x))
