"""Muon for a model's hidden matrices and AdamW for its other weights, as one optimiser with one learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from lightning_llm.errors import require_not_negative, require_positive, require_share

# Of the quintic whose five rounds bring singular values to about 1, as in torch.optim.Muon.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# AdamW's updates are about this large for each weight. With Muon's scaled to match, one rate and decay suit both.
_UPDATE_RMS = 0.2


def orthogonalized(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations on [..., rows, columns].

    They run in float32. In bfloat16 they turn the rounding that differs between devices into 5% of the step.
    """
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    wide = (matrices.mT if is_tall else matrices).to(torch.promote_types(matrices.dtype, torch.float32))
    wide = wide.reshape(-1, *wide.shape[-2:])
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp_min(1e-20)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return (wide.mT if is_tall else wide).reshape(matrices.shape).to(matrices.dtype).contiguous()


class Muon(Optimizer):
    """Groups with `use_muon` take Muon's step, each of several stacked matrices on its own. The rest take AdamW's.

    Args:
        momentum: Muon's.
        nesterov: Whether Muon looks ahead along its momentum.
        ns_steps: The number of Newton-Schulz iterations.
        betas: AdamW's.
        eps: AdamW's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        first, second = betas
        require_share(momentum=momentum, **{"the first of betas": first, "the second of betas": second})
        require_positive(ns_steps=ns_steps)
        require_not_negative(eps=eps)
        own = {"use_muon": False, "momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps, "fused": True} | own
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """All ranks of a job must take it together, on the same gradient: they share the orthogonalising."""
        with torch.enable_grad():
            loss = closure() if closure else None
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if not group["use_muon"]:
                    self._step_adamw(weights, group)
                    continue
                # Neighbours in size go together, so that no rank waits long for another.
                weights.sort(key=Tensor.numel)
                for start in range(0, len(weights), ranks):
                    self._step_muon(weights[start : start + ranks], group, ranks)
        return loss

    def _step_muon(self, weights: list[Tensor], group: dict[str, Any], ranks: int) -> None:
        """Each rank orthogonalises one of `weights`."""
        updates = [self._direction(weight, group) for weight in weights]
        if (rank := distributed.get_rank() if ranks > 1 else 0) < len(updates):
            updates[rank] = orthogonalized(updates[rank], group["ns_steps"])
        for owner, (weight, update) in enumerate(zip(weights, updates, strict=True)):
            if ranks > 1:
                distributed.broadcast(update, owner)
            if isinstance(weight, DTensor):
                update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None)
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update, alpha=-group["lr"] * _UPDATE_RMS * math.sqrt(max(weight.shape[-2:])))

    def _direction(self, weight: Tensor, group: dict[str, Any]) -> Tensor:
        """Update the momentum, and give a whole copy of what is to be orthogonalised."""
        gradient, state = weight.grad, self.state[weight]
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction: Tensor = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum.clone()
        return (direction.full_tensor() if isinstance(direction, DTensor) else direction).contiguous()

    def _step_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = moments | {"step": torch.zeros((), dtype=torch.float32, device=weight.device)}
        means, squares, steps = ([self.state[w][name] for w in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, [weight.grad for weight in weights], means, squares, [], steps, **settings)
