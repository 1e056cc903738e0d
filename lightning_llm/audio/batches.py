"""From the rows of a micro-batch to padded features and labels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import numpy as np
import pyarrow as pa
import torch

from lightning_llm.audio.augment import Augmentation
from lightning_llm.audio.clips import ClipRules, StoredClip
from lightning_llm.audio.features import BINS, Features, Normalize, normalise
from lightning_llm.audio.reading import SAMPLE_RATE, AudioReader, Samples, UnusableAudio, change_speed
from lightning_llm.audio.transcripts import Labels
from lightning_llm.audio.vad import keep
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cache.prepared import to_arrow, to_numpy
from lightning_llm.data.dataset import Batch
from lightning_llm.data.hashing import digest
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError


def pad_features(clips: list[Features], normalize: Normalize) -> Batch:
    """`mel` [clips, frames, 80], with each clip normalised on its own and zeros after it, and `mel_lengths`."""
    lengths = [len(features) for features in clips]
    mel = np.empty((len(clips), max(lengths), BINS), np.float32)
    for row, features, length in zip(mel, clips, lengths, strict=True):
        row[:length], row[length:] = features, 0
        normalise(row[:length], normalize)
    return {"mel": torch.from_numpy(mel), "mel_lengths": torch.tensor(lengths)}


@dataclass(frozen=True)
class Collator:
    rules: ClipRules
    augmentation: Augmentation
    batch_frames: int
    to_ids: Callable[[Labels], Labels]
    cache: Cache | None

    def __call__(self, units: list[Unit], seed: int) -> Batch:
        clips = [StoredClip.of(columns) for (columns,) in units]
        random = Random(seed)
        speed = self.augmentation.speed(random)
        room = self.batch_frames // len(clips) - max(len(clip.labels) for clip in clips)
        with self.rules.reader() as reader:
            features = [self._features_that_fit(clip, speed, room, reader) for clip in clips]
        batch = pad_features(features, self.rules.frontend.normalize)
        for row, own in zip(batch["mel"].numpy(), features, strict=True):
            self.augmentation.mask(row[: len(own)], random)
        return batch | self._text(clips) | {"audio_paths": [clip.name for clip in clips]}

    def _text(self, clips: list[StoredClip]) -> Batch:
        lengths = np.array([len(clip.labels) for clip in clips])
        txt = np.zeros((len(clips), lengths.max()), np.int64)
        txt[np.arange(txt.shape[1]) < lengths[:, None]] = self.to_ids(np.concatenate([clip.labels for clip in clips]))
        transcripts = [clip.text for clip in clips]
        return {"txt": torch.from_numpy(txt), "txt_lengths": torch.from_numpy(lengths), "transcripts": transcripts}

    def _features_that_fit(self, clip: StoredClip, speed: float, room: int, reader: AudioReader) -> Features:
        """A clip keeps its own speed where the other would leave CTC too few frames, or overfill the batch."""
        if speed != 1:
            features = self._features(clip, speed, reader)
            if self.rules.fewest_frames(clip.labels) <= len(features) <= room:
                return features
        return self._features(clip, 1.0, reader)

    def _features(self, clip: StoredClip, speed: float, reader: AudioReader) -> Features:
        frontend = self.rules.frontend
        key = digest("features", frontend.features, clip.sound.hex(), float(speed))
        if self.cache is not None and (table := self.cache.get(key)) is not None:
            cached: Features = to_numpy(table["mel"]).reshape(-1, BINS)
            return cached
        features = frontend.fbank.compute(change_speed(_read_again(clip, reader), speed))
        if self.cache is not None:
            # A full cache costs time, but need not stop the run.
            with suppress(UserError):
                self.cache.put(key, pa.RecordBatch.from_arrays([to_arrow(features.ravel())], ["mel"]))
        return features


def _read_again(clip: StoredClip, reader: AudioReader) -> Samples:
    """Skipping a clip now would change the plan on this rank alone, so a file that changed stops the run."""
    try:
        samples = reader.read(clip.clip, clip.samples / SAMPLE_RATE + 1)
    except UnusableAudio as fault:
        cause = fault.reason
    else:
        if len(samples) == clip.samples:
            return keep(samples, clip.stretches)
        cause = "another length"
    raise UserError(f"{clip.name} changed while it was in use ({cause}). Put it back, or start a new run.")
