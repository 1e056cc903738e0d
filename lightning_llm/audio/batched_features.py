"""Features of a whole batch of waveforms, on the device that trains. Those of a clip ignore its padding."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import spectrogram

from lightning_llm.audio.features import FILTERS, PREEMPHASIS, WINDOWS, Normalize
from lightning_llm.audio.frontend import Frontend
from lightning_llm.errors import UserError

Send = Callable[[Tensor], Tensor]
"""Copies a tensor from the host to the device."""
_P = ParamSpec("_P")


def _in_float32(compute: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    @wraps(compute)
    def without_autocast(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        first: Any = args[0]
        with torch.autocast(first.device.type, enabled=False):
            return compute(*args, **kwargs)

    return without_autocast


def inside(lengths: Tensor, size: int) -> Tensor:
    """[clips, size]: what is not padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def waveforms_of(batch: Mapping[str, Any], send: Send) -> Tensor:
    """A user's own DataLoader has made a tensor of them already."""
    if (waveforms := batch.get("waveforms")) is None:
        raise UserError(
            "A pretrained model needs waveforms. Use ASRDataModule, or give ASRDataset the module as model."
        )
    return waveforms.float() if isinstance(waveforms, Tensor) else send(torch.from_numpy(waveforms))


def mel_of(batch: Mapping[str, Any], frontend: Frontend, send: Send) -> Tensor:
    """What the batch would have held as `mel`."""
    waveforms, frames = waveforms_of(batch, send), batch["mel_lengths"]
    mel = kaldi(waveforms, send) if frontend.features == "kaldi" else slaney(waveforms, batch["waveform_lengths"], send)
    return masked(normalised(mel[:, : frontend.fbank.frames(waveforms.shape[1])], frames, frontend.normalize), batch)


@_in_float32
def kaldi(waveforms: Tensor, send: Send) -> Tensor:
    frames = waveforms.unfold(1, 400, 160)
    frames = frames - frames.mean(dim=2, keepdim=True)
    # The window is zero at a frame's first sample, so it does not matter what comes before that.
    emphasised = frames - frames.roll(1, dims=2) * PREEMPHASIS
    power = torch.fft.rfft(emphasised * send(WINDOWS["kaldi"][:400]), 512).abs().square()
    energies: Tensor = power @ send(FILTERS["kaldi"])
    return energies.clamp(min=torch.finfo(torch.float32).eps).log()


@_in_float32
def slaney(waveforms: Tensor, lengths: Tensor, send: Send) -> Tensor:
    """Each clip is mirrored at its own ends."""
    period = 2 * (lengths[:, None] - 1).clamp(min=1)
    places = torch.arange(-512, waveforms.shape[1] + 512, device=waveforms.device) % period
    frames = waveforms.gather(1, torch.minimum(places, period - places)).unfold(1, 1024, 256)
    magnitudes: Tensor = torch.fft.rfft(frames * send(WINDOWS["slaney"])).abs().float() @ send(FILTERS["slaney"])
    return magnitudes.clamp(min=1e-10).log10()


@_in_float32
def whisper(waveforms: Tensor, extractor: Any, send: Send) -> Tensor:
    """[clips, frames, bins], of clips that are padded with silence to the model's window."""
    size, padded = extractor.n_fft, F.pad(waveforms, (0, extractor.n_samples - waveforms.shape[1]))
    window = torch.hann_window(size, dtype=torch.float32, device=waveforms.device)
    power: Tensor = spectrogram(padded, 0, window, size, extractor.hop_length, size, power=2, normalized=False)
    mel = (power[..., :-1].mT @ send(torch.from_numpy(extractor.mel_filters).float())).clamp(min=1e-10).log10()
    return torch.maximum(mel, mel.amax(dim=(1, 2), keepdim=True) - 8) / 4 + 1


def normalised(values: Tensor, lengths: Tensor, how: Normalize, floor: float = 1e-5, correction: int = 0) -> Tensor:
    """[clips, frames, bins] with zero mean and unit variance in each clip, and zeros after it."""
    real = inside(lengths, values.shape[1])[..., None]
    if how == "none":
        return values * real
    axes = (1,) if how == "per_bin" else (1, 2)
    count = real.expand_as(values).sum(axes, keepdim=True)
    centred = (values - (values * real).sum(axes, keepdim=True) / count) * real
    return centred / (centred.square().sum(axes, keepdim=True) / (count - correction).clamp(min=1) + floor).sqrt()


def masked(features: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """SpecAugment, where the batch brings its masks."""
    if "masked_bins" not in batch:
        return features
    size, frames = features.shape[1], batch["masked_frames"]
    real = inside(batch["mel_lengths"], size)[..., None]
    mean = (features * real).sum((1, 2), keepdim=True) / (real.sum((1, 2), keepdim=True) * features.shape[2])
    hidden = batch["masked_bins"][:, None] | F.pad(frames, (0, size - frames.shape[1]))[..., None]
    return torch.where(hidden & real, mean, features)
