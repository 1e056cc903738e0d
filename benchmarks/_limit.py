"""The limit of training: its useful arithmetic, at the best rate that this machine reaches in matrix products."""

import time
from collections.abc import Iterable
from typing import Any

TRAINING = 3
"""A forward and a backward pass, in forward passes."""


def product_rate(device: str) -> float:
    """FLOP/s of the fastest of many square products in float32."""
    import torch

    best = 0.0
    for size in (512, 1024, 2048) if device == "cpu" else (4096, 8192):
        left, right, out = torch.randn(3, size, size, device=device)
        end = time.perf_counter() + 0.7
        while (began := time.perf_counter()) < end:
            # Reading a number waits for a GPU.
            torch.mm(left, right, out=out)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


class Flops:
    """Of a forward pass. Only products count, and none for padding, a masked score or a logit without a label."""

    def __init__(self, model: Any) -> None:
        import torch

        def weights(module: Any) -> int:
            return sum(part.weight.numel() for part in module.modules() if isinstance(part, torch.nn.Linear))

        self._config = model.config
        self._body = 2 * weights(model.base_model)
        self._head = 2 * weights(model) - self._body
        self._sides = sum(
            sum(part.weight.shape) for part in model.base_model.modules() if isinstance(part, torch.nn.Linear)
        )

    def causal(self, length: int, labels: int, shared: int = 0) -> int:
        """A sequence whose first `shared` tokens were counted with another."""
        scores = sum(range(shared + 1, length + 1))
        return self._total(length - shared, labels, [scores] * self._config.num_hidden_layers)

    def training_with_lora(self, length: int, labels: int, rank: int) -> int:
        """Both passes over a sequence, in which a frozen weight gets no gradient."""
        frozen = length * self._body + labels * self._head
        return TRAINING * (self.causal(length, labels) + 2 * length * rank * self._sides) - frozen

    def masked(self, length: int, labels: int) -> int:
        reach = self._config.local_attention // 2
        near = sum(min(place + reach + 1, length) - max(place - reach, 0) for place in range(length))
        scores = (near if kind == "sliding_attention" else length**2 for kind in self._config.layer_types)
        return self._total(length, labels, scores)

    def _total(self, tokens: int, labels: int, scores_of_layers: Iterable[int]) -> int:
        return tokens * self._body + labels * self._head + 4 * self._config.hidden_size * sum(scores_of_layers)
