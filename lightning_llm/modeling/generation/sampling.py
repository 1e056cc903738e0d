"""Sampling the next token from logits."""

import math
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
    """Seeded noise for `count` rows. What a row gets depends neither on the device nor on which others are sampled."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._generator = count, torch.Generator().manual_seed(seed)

    def roll(self, vocabulary: int) -> Tensor:
        """What `draw` needs for the next token of each row, on the host."""
        size = _block_size(vocabulary)
        noise = torch.empty(self.count, -(-vocabulary // size) + size, dtype=torch.float32, device="cpu")
        return noise.exponential_(generator=self._generator)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """A token for each row, from its `weights` [rows, vocabulary] and its row of a `Dice`'s noise.

    Tokens race with exponential noise, so that the rounding of other hardware changes a draw only on a near tie; a
    search in cumulative sums would meet such an edge at every token of the vocabulary. The race is run among blocks of
    tokens and then within the winner, which takes 2 sqrt(vocabulary) random numbers instead of one a token.
    """
    size = _block_size(weights.shape[1])
    if spare := -weights.shape[1] % size:
        weights = functional.pad(weights, (0, spare))
    blocks, noise = weights.reshape(len(weights), -1, size), send(noise.clamp_min(1e-30), weights.device)
    block = (blocks.sum(2) / noise[:, size:]).argmax(1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block] / noise[:, :size]).argmax(1)
    return block * size + within


def _block_size(vocabulary: int) -> int:
    return 1 << (vocabulary.bit_length() // 2)
