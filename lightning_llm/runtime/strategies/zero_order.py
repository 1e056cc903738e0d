"""ZeRO-1 and ZeRO-2 add up the ranks' gradients by their order of arrival, whichever weights they belong to."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class FixedOrder:
    """Hands gradients on from the last weight to the first, as DDP does, with zeros for a weight that was not used.

    So ranks may take different paths through a model, as with LayerDrop or experts that are modules of their own.
    """

    def __init__(self, zero: Any, weights: Iterable[nn.Parameter]) -> None:
        self._zero = zero
        groups = {weight: number for number, group in enumerate(zero.bit16_groups) for weight in group}
        self._order = [(weight, groups[weight]) for weight in weights if weight in groups][::-1]
        self._arrived: set[nn.Parameter] = set()
        self._handed = 0
        self._reduce = zero.reduce_independent_p_g_buckets_and_remove_grads
        self._finish = zero.independent_gradient_partition_epilogue
        zero.reduce_independent_p_g_buckets_and_remove_grads = self._on_arrival
        zero.independent_gradient_partition_epilogue = self._on_end_of_pass

    def _on_arrival(self, weight: nn.Parameter, _: int) -> None:
        self._arrived.add(weight)
        while self._handed < len(self._order) and self._order[self._handed][0] in self._arrived:
            self._reduce(*self._order[self._handed])
            self._handed += 1

    def _on_end_of_pass(self) -> None:
        for weight, group in self._order[self._handed :] if self._arrived else ():
            if self._zero.get_gradient_for_reduction(weight) is None:
                weight.grad = torch.zeros_like(weight)
                if self._zero.use_grad_accum_attribute:
                    self._zero._fill_param_grad_accum_attribute(weight)
            self._reduce(weight, group)
        self._arrived, self._handed = set(), 0
        self._finish()
