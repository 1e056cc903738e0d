"""A Conformer encoder in which a clip's output depends on neither its padding nor its neighbours in the batch.

Padding is masked out of attention and zeroed before every convolution, and all norms are over one frame.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_llm.errors import UserError, require_positive, suggestion

_TIME_STRIDES = {1: (1, 1), 2: (2, 1), 4: (2, 2), 8: (2, 2, 2)}


@dataclass(frozen=True)
class ConformerConfig:
    """The defaults have the width and depth of the paper's small model, and about 8 million weights."""

    hidden_size: int = 144
    num_layers: int = 16
    num_heads: int = 4
    kernel_size: int = 31
    subsampling: int = 4
    subsampling_channels: int = 64
    dropout: float = 0.1

    def __post_init__(self) -> None:
        sizes = {name: value for name, value in vars(self).items() if name != "dropout"}
        for name in (name for name, value in sizes.items() if type(value) is not int):
            raise UserError(f"model_config: {name} is {sizes[name]!r}, but it must be a whole number.")
        require_positive(**sizes)
        rules = {
            "hidden_size must be a multiple of twice num_heads": self.hidden_size % (2 * self.num_heads) == 0,
            "kernel_size must be odd": self.kernel_size % 2 == 1,
            "subsampling must be 1, 2, 4 or 8": self.subsampling in _TIME_STRIDES,
            "dropout must be from 0 to below 1": isinstance(self.dropout, int | float) and 0 <= self.dropout < 1,
        }
        for rule in (rule for rule, holds in rules.items() if not holds):
            raise UserError(f"model_config: {rule}.")

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "ConformerConfig":
        known = [field.name for field in fields(cls)]
        for name in settings.keys() - known:
            raise UserError(f"model_config has no {name}.{suggestion(name, known)} It takes {', '.join(known)}.")
        return cls(**settings)


class Conformer(nn.Module):
    def __init__(self, config: ConformerConfig, bins: int) -> None:
        super().__init__()
        self.subsampler = _Subsampler(config, bins)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_layers))
        self._head_size = config.hidden_size // config.num_heads

    def forward(self, mel: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From [clips, frames, bins] to [clips, outputs, hidden], with ceil(length / subsampling) outputs a clip."""
        hidden, lengths = self.subsampler(mel, lengths)
        hidden = self.dropout(hidden)
        padding, rotation = _padding(lengths, hidden.shape[1]), _rotation(hidden, self._head_size)
        for layer in self.layers:
            hidden = layer(hidden, padding, rotation)
        return hidden, lengths


class _Subsampler(nn.Module):
    def __init__(self, config: ConformerConfig, bins: int) -> None:
        super().__init__()
        channels, strides = config.subsampling_channels, _TIME_STRIDES[config.subsampling]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels if depth else 1, channels, 3, (stride, 2), padding=1)
            for depth, stride in enumerate(strides)
        )
        self.projection = nn.Linear(channels * -(-bins // 2 ** len(strides)), config.hidden_size)
        self._strides = strides

    def forward(self, mel: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        image = mel[:, None]
        for convolution, stride in zip(self.convolutions, self._strides, strict=True):
            image = image.masked_fill(_padding(lengths, image.shape[2])[:, None, :, None], 0)
            image, lengths = convolution(image).relu(), (lengths + stride - 1) // stride
        return self.projection(image.transpose(1, 2).flatten(2)), lengths


class _Layer(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.first_half = _feed_forward(config.hidden_size)
        self.attention = _Attention(config.hidden_size, config.num_heads)
        self.convolution = _Convolution(config.hidden_size, config.kernel_size)
        self.second_half = _feed_forward(config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, hidden: Tensor, padding: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        hidden = hidden.add(self.dropout(self.first_half(hidden)), alpha=0.5)
        hidden = hidden + self.dropout(self.attention(hidden, padding, rotation))
        hidden = hidden + self.dropout(self.convolution(hidden, padding))
        hidden = hidden.add(self.dropout(self.second_half(hidden)), alpha=0.5)
        output: Tensor = self.norm(hidden)
        return output


class _Attention(nn.Module):
    """Rotary positions make attention relative, as in the paper, and still allow a fused kernel."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.inputs = nn.Linear(size, 3 * size)
        self.output = nn.Linear(size, size)
        self._heads = heads

    def forward(self, hidden: Tensor, padding: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        query, key, value = self.inputs(self.norm(hidden)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        visible = ~padding[:, None, None]
        mixed = F.scaled_dot_product_attention(_rotate(query, *rotation), _rotate(key, *rotation), value, visible)
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class _Convolution(nn.Module):
    def __init__(self, size: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.gate = nn.Linear(size, 2 * size)
        self.depthwise = nn.Conv1d(size, size, kernel_size, padding=kernel_size // 2, groups=size)
        self.inner_norm = nn.LayerNorm(size)
        self.output = nn.Linear(size, size)

    def forward(self, hidden: Tensor, padding: Tensor) -> Tensor:
        gated = F.glu(self.gate(self.norm(hidden))).masked_fill(padding[..., None], 0)
        mixed = self.depthwise(gated.transpose(1, 2)).transpose(1, 2)
        output: Tensor = self.output(F.silu(self.inner_norm(mixed)))
        return output


def _feed_forward(size: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.SiLU(), nn.Linear(4 * size, size))


def _padding(lengths: Tensor, frames: int) -> Tensor:
    return torch.arange(frames, device=lengths.device) >= lengths[:, None]


def _rotation(hidden: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """The cosines and the signed sines, [frames, head size]. Angles are float32 in any precision."""
    rates = 10_000.0 ** (-torch.arange(0, head_size, 2, device=hidden.device, dtype=torch.float32) / head_size)
    angles = torch.arange(hidden.shape[1], device=hidden.device, dtype=torch.float32)[:, None] * rates
    return angles.cos().repeat(1, 2).to(hidden), torch.cat([-angles.sin(), angles.sin()], dim=1).to(hidden)


def _rotate(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.addcmul(heads * cosines, heads.roll(heads.shape[-1] // 2, dims=-1), sines).to(heads.dtype)
