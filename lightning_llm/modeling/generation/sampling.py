"""Sampling the next token from logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lightning_llm.errors import UserError
from lightning_llm.modeling.transfer import send


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise UserError(
                f"temperature is {self.temperature}, but it must be above zero, or no answers would differ."
            )
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, but it must be above 0 and at most 1.")
        if self.top_k < 0:
            raise UserError(f"top_k is {self.top_k}, but it must be zero (off) or above.")

    def weights(self, logits: Tensor) -> Tensor:
        """Weights in proportion to the chance of each token, [rows, vocabulary]."""
        scores = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        if 0 < self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        chances = scores.softmax(1)
        if self.top_p == 1:
            return chances
        ordered, order = chances.sort(dim=1, descending=True, stable=True)
        return chances.scatter_(1, order, ordered.masked_fill(ordered.cumsum(1) - ordered >= self.top_p, 0))


class Dice:
    """Seeded draws for a set of rows. What a row gets depends neither on the device nor on which others are asked for.

    Tokens race with exponential noise, so that the rounding of other hardware changes a draw only on a near tie; a
    search in cumulative sums would meet such an edge at every token of the vocabulary. The race is run among blocks of
    tokens and then within the winner, which takes 2 sqrt(vocabulary) random numbers instead of one a token.
    """

    def __init__(self, counts: Sequence[int], seeds: Sequence[int], first: int = 0) -> None:
        """The first seed serves the first `counts[0]` rows, and so on. `draw` counts its rows from `first`."""
        self._counts, self._first = list(counts), first
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def draw(self, weights: Tensor, rows: Tensor) -> Tensor:
        """A token for each of `rows`, from its `weights` [len(rows), vocabulary]."""
        size = 1 << (weights.shape[1].bit_length() // 2)
        if spare := -weights.shape[1] % size:
            weights = functional.pad(weights, (0, spare))
        blocks = weights.reshape(len(rows), -1, size)
        noise = torch.empty(sum(self._counts), blocks.shape[1] + size, dtype=torch.float32, device="cpu")
        for part, generator in zip(noise.split(self._counts), self._generators, strict=True):
            part.exponential_(generator=generator)
        noise = send(noise[rows + self._first].clamp_min_(1e-30), weights.device)
        block = (blocks.sum(2) / noise[:, size:]).argmax(1)
        within = (blocks[torch.arange(len(blocks), device=block.device), block] / noise[:, :size]).argmax(1)
        return block * size + within
