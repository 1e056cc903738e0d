"""What varies a clip from one epoch to the next. All of it is drawn from a micro-batch's seed."""

from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from torch import Tensor

from lightning_llm.audio.features import BINS, Features
from lightning_llm.errors import UserError, require_not_negative, require_share


@dataclass(frozen=True)
class Augmentation:
    """`ASRDataModule` explains each. The defaults change nothing."""

    speeds: tuple[float, ...] = (1.0,)
    frequency_masks: int = 0
    frequency_mask_bins: int = 27
    time_masks: int = 0
    time_mask_share: float = 0.05

    def __post_init__(self) -> None:
        if not self.speeds or not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise UserError(
                f"speeds is {list(self.speeds)}, but it takes factors from 0.5 to 2, such as [0.9, 1, 1.1]."
            )
        require_not_negative(frequency_masks=self.frequency_masks, time_masks=self.time_masks)
        require_share(time_mask_share=self.time_mask_share)
        if not 0 <= self.frequency_mask_bins <= BINS:
            raise UserError(f"frequency_mask_bins is {self.frequency_mask_bins}, but it must be from 0 to {BINS}.")

    @property
    def stretch(self) -> float:
        """The most that a clip grows by."""
        return 1 / min(1, *self.speeds)

    @property
    def has_masks(self) -> bool:
        return bool(self.frequency_masks or self.time_masks)

    def speed(self, random: Random) -> float:
        """One speed for a whole micro-batch, so that clips of one length stay so and need no more padding."""
        return self.speeds[_below(len(self.speeds), random)]

    def mask(self, features: Features, random: Random) -> None:
        """SpecAugment, in place: bands of bins and stretches of frames become the clip's mean."""
        if self.has_masks:
            mean, (bins, frames) = features.mean(), self._bands(len(features), BINS, random)
            for band in bins:
                features[:, band] = mean
            for band in frames:
                features[band] = mean

    def masks(self, lengths: list[int], width: int, random: Random) -> dict[str, Tensor]:
        """The same for features that are yet to be computed: `masked_bins` and `masked_frames`, a row for each clip."""
        bins, frames = np.zeros((len(lengths), width), bool), np.zeros((len(lengths), max(lengths)), bool)
        for row, length in enumerate(lengths):
            for mask, bands in zip((bins, frames), self._bands(length, width, random), strict=True):
                for band in bands:
                    mask[row, band] = True
        return {"masked_bins": torch.from_numpy(bins), "masked_frames": torch.from_numpy(frames)}

    def _bands(self, frames: int, width: int, random: Random) -> tuple[list[slice], list[slice]]:
        bins = [_band(width, min(self.frequency_mask_bins, width), random) for _ in range(self.frequency_masks)]
        return bins, [_band(frames, int(frames * self.time_mask_share), random) for _ in range(self.time_masks)]


def _band(size: int, widest: int, random: Random) -> slice:
    width = _below(widest + 1, random)
    start = _below(size - width + 1, random)
    return slice(start, start + width)


def _below(count: int, random: Random) -> int:
    # Of Random's methods, only `random` promises the same numbers in every version of Python.
    return int(random.random() * count)
