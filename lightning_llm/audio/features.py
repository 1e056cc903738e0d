"""Log-mel features of 16 kHz audio, as [frames, 80]."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchaudio.compliance.kaldi import get_mel_banks
from torchaudio.functional import melscale_fbanks

from lightning_llm.audio.reading import SAMPLE_RATE, Samples

BINS = 80
Features = NDArray[np.float32]
FeatureName = Literal["kaldi", "slaney"]
Normalize = Literal["per_bin", "per_clip", "none"]

PREEMPHASIS = 0.97
WINDOWS = {
    "kaldi": F.pad(torch.hann_window(400, periodic=False, dtype=torch.float32) ** 0.85 * 32768, (0, 112)),
    "slaney": torch.hann_window(1024, dtype=torch.float64),
}
FILTERS = {
    "kaldi": F.pad(get_mel_banks(BINS, 512, SAMPLE_RATE, 20, 0, 100, -500, 1)[0], (0, 1)).T.contiguous(),
    "slaney": melscale_fbanks(513, 80, 7600, BINS, SAMPLE_RATE, norm="slaney", mel_scale="slaney"),
}
"""[frequencies, bins]."""

# Blocks bound the memory of a long recording. Each costs about 0.1 ms to set up, so most clips are one.
_KALDI_BLOCK = 1280
_SLANEY_BLOCK = 64


class Fbank(NamedTuple):
    hop: int
    reach: int
    """The samples that the first frame needs."""
    compute: Callable[[Samples], Features]

    def frames(self, samples: int) -> int:
        return max(0, 1 + (samples - self.reach) // self.hop)

    def samples(self, frames: int) -> int:
        """The most that give no more than `frames`."""
        return self.reach + frames * self.hop - 1


def kaldi(samples: Samples) -> Features:
    """Kaldi's fbank without dither: 25 ms every 10 ms, at the scale of 16-bit integers.

    Rounding decides the quietest bins, by 0.03 in real speech. So each frame goes through Kaldi's own sequence of
    single-precision steps, although pre-emphasising the signal once would be the same on paper.
    """
    if len(samples) < 400:
        return np.empty((0, BINS), np.float32)
    window, banks = WINDOWS["kaldi"], _BANKS["kaldi"]
    frames = torch.from_numpy(samples).unfold(0, 400, 160)
    energies = torch.empty(len(frames), BINS, dtype=torch.float32)
    for start in range(0, len(frames), _KALDI_BLOCK):
        block = frames[start : start + _KALDI_BLOCK]
        padded = torch.empty(len(block), 512, dtype=torch.float32)
        padded[:, 400:] = 0
        torch.sub(block, block.mean(dim=1, keepdim=True), out=padded[:, :400])
        # Whole rows are the fastest to work on. What spills over a frame's edges meets a zero of the window.
        flat = padded.view(-1)
        flat[1:].sub_(flat[:-1] * PREEMPHASIS)
        banks.apply(_magnitudes(padded.mul_(window)).square_(), energies[start : start + _KALDI_BLOCK])
    return energies.clamp_(min=torch.finfo(torch.float32).eps).log_().numpy()


def slaney(samples: Samples) -> Features:
    """SpeechT5's: log10 of the mel magnitudes of centred frames, 64 ms every 16 ms, with a double-precision FFT."""
    window, banks = WINDOWS["slaney"], _BANKS["slaney"]
    frames = torch.from_numpy(np.pad(samples, 512, mode="reflect").astype(np.float64)).unfold(0, 1024, 256)
    magnitudes = torch.empty(len(frames), BINS, dtype=torch.float32)
    for block, result in zip(frames.split(_SLANEY_BLOCK), magnitudes.split(_SLANEY_BLOCK), strict=True):
        banks.apply(_magnitudes(block * window).float(), result)
    return magnitudes.clamp_(min=1e-10).log10_().numpy()


FBANKS: dict[str, Fbank] = {"kaldi": Fbank(160, 400, kaldi), "slaney": Fbank(256, 0, slaney)}


def normalise(features: Features, how: Normalize) -> None:
    """Scale a clip's features to zero mean and unit variance, in place."""
    if how != "none":
        axis = 0 if how == "per_bin" else None
        features -= features.mean(axis)
        features /= np.sqrt(np.square(features).mean(axis) + 1e-5)


def _magnitudes(frames: Tensor) -> Tensor:
    # torch has the faster FFT, and NumPy by far the faster modulus.
    return torch.from_numpy(np.abs(torch.fft.rfft(frames).numpy()))


class _MelBanks:
    """Each filter covers few frequencies, so three narrow products do a third of the arithmetic of the whole one."""

    def __init__(self, filters: Tensor) -> None:
        self._parts = []
        for bins in (slice(0, 48), slice(48, 64), slice(64, BINS)):
            used = np.flatnonzero(filters[:, bins].any(dim=1))
            band = slice(used[0], used[-1] + 1)
            self._parts.append((band, bins, filters[band, bins].contiguous()))

    def apply(self, spectra: Tensor, out: Tensor) -> None:
        for band, bins, weights in self._parts:
            torch.mm(spectra[:, band], weights, out=out[:, bins])


_BANKS = {name: _MelBanks(filters) for name, filters in FILTERS.items()}
