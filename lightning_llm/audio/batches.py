"""From the rows of a micro-batch to padded features or waveforms, and labels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch

from lightning_llm.audio.augment import Augmentation
from lightning_llm.audio.clips import ClipRules, StoredClip
from lightning_llm.audio.features import BINS, Fbank, Features, Normalize, normalise
from lightning_llm.audio.reading import Samples, change_speed
from lightning_llm.audio.rereading import read_again
from lightning_llm.audio.transcripts import Labels
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.prepared import to_arrow, to_numpy
from lightning_llm.data.dataset import Batch
from lightning_llm.data.hashing import digest
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError

_Sound = TypeVar("_Sound")


def pad_features(clips: list[Features], normalize: Normalize) -> Batch:
    """`mel` [clips, frames, 80], with each clip normalised on its own and zeros after it, and `mel_lengths`."""
    lengths = [len(features) for features in clips]
    mel = np.empty((len(clips), max(lengths), BINS), np.float32)
    for row, features, length in zip(mel, clips, lengths, strict=True):
        row[:length], row[length:] = features, 0
        normalise(row[:length], normalize)
    return {"mel": torch.from_numpy(mel), "mel_lengths": torch.tensor(lengths)}


def pad_waveforms(clips: list[Samples], fbank: Fbank) -> Batch:
    """`waveforms` [clips, samples] with zeros after each, `waveform_lengths`, and the frames as `mel_lengths`.

    They are a NumPy array, because Lightning would round a tensor to the precision of the model.
    """
    lengths = [len(samples) for samples in clips]
    waveforms = np.zeros((len(clips), max(lengths)), np.float32)
    for row, samples in zip(waveforms, clips, strict=True):
        row[: len(samples)] = samples
    frames = torch.tensor([fbank.frames(length) for length in lengths])
    return {"waveforms": waveforms, "waveform_lengths": torch.tensor(lengths), "mel_lengths": frames}


@dataclass(frozen=True)
class Collator:
    rules: ClipRules
    augmentation: Augmentation
    batch_frames: int
    to_ids: Callable[[Labels], Labels]
    cache: Cache | None
    bins_on_device: int | None
    """If set, a batch holds waveforms, from which the module computes features with this many bins."""

    def __call__(self, units: list[Unit], seed: int) -> Batch:
        clips = [StoredClip.of(columns) for (columns,) in units]
        random = Random(seed)
        speed = self.augmentation.speed(random)
        room = self.batch_frames // len(clips) - max(len(clip.labels) for clip in clips)
        padded = self._padded_features if self.bins_on_device is None else self._padded_waveforms
        return padded(clips, speed, room, random) | self._text(clips) | {"audio_paths": [clip.name for clip in clips]}

    def _padded_features(self, clips: list[StoredClip], speed: float, room: int, random: Random) -> Batch:
        sounds = [None] * len(clips) if self.cache else read_again(clips, self.rules.reader)
        features = [
            self._fitting(partial(self._features, clip, sound), len, clip, speed, room)
            for clip, sound in zip(clips, sounds, strict=True)
        ]
        batch = pad_features(features, self.rules.frontend.normalize)
        for row, own in zip(batch["mel"].numpy(), features, strict=True):
            self.augmentation.mask(row[: len(own)], random)
        return batch

    def _padded_waveforms(self, clips: list[StoredClip], speed: float, room: int, random: Random) -> Batch:
        fbank, room = self.rules.frontend.fbank, min(room, self.rules.window or room)
        sounds = [
            self._fitting(partial(change_speed, sound), lambda own: fbank.frames(len(own)), clip, speed, room)
            for clip, sound in zip(clips, read_again(clips, self.rules.reader), strict=True)
        ]
        batch = pad_waveforms(sounds, fbank)
        if self.augmentation.has_masks and self.bins_on_device:
            batch |= self.augmentation.masks(batch["mel_lengths"].tolist(), self.bins_on_device, random)
        return batch

    def _text(self, clips: list[StoredClip]) -> Batch:
        lengths = np.array([len(clip.labels) for clip in clips])
        txt = np.zeros((len(clips), lengths.max()), np.int64)
        txt[np.arange(txt.shape[1]) < lengths[:, None]] = self.to_ids(np.concatenate([clip.labels for clip in clips]))
        transcripts = [clip.text for clip in clips]
        return {"txt": torch.from_numpy(txt), "txt_lengths": torch.from_numpy(lengths), "transcripts": transcripts}

    def _fitting(
        self, at: Callable[[float], _Sound], frames: Callable[[_Sound], int], clip: StoredClip, speed: float, room: int
    ) -> _Sound:
        """A clip keeps its own speed where the other would leave CTC too few frames, or overfill the batch."""
        if speed != 1 and self.rules.fewest_frames(clip.labels) <= frames(sound := at(speed)) <= room:
            return sound
        return at(1.0)

    def _features(self, clip: StoredClip, sound: Samples | None, speed: float) -> Features:
        """Without its `sound`, a clip is read only if the cache lacks its features."""
        frontend = self.rules.frontend
        key = digest("features", frontend.features, clip.sound.hex(), float(speed))
        if self.cache is not None and (table := self.cache.get(key)) is not None:
            cached: Features = to_numpy(table["mel"]).reshape(-1, BINS)
            return cached
        sound = read_again([clip], self.rules.reader)[0] if sound is None else sound
        features = frontend.fbank.compute(change_speed(sound, speed))
        if self.cache is not None:
            # A full cache costs time, but need not stop the run.
            with suppress(UserError):
                self.cache.put(key, pa.RecordBatch.from_arrays([to_arrow(features.ravel())], ["mel"]))
        return features
