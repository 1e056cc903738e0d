"""The settings that lead from a recording to a model's input. Training and transcription must agree on them."""

from dataclasses import dataclass

import numpy as np

from lightning_llm.audio.features import FBANKS, Fbank, FeatureName, Normalize
from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.audio.vad import find_speech
from lightning_llm.data.hashing import Ints
from lightning_llm.errors import UserError, require_choice, require_positive


@dataclass(frozen=True)
class Frontend:
    """`ASRDataModule` explains each."""

    features: FeatureName = "kaldi"
    normalize: Normalize = "none"
    vad: bool = False
    max_pause: float | None = None
    max_clip_frames: int = 5_000

    def __post_init__(self) -> None:
        require_choice(FeatureName, features=self.features)
        require_choice(Normalize, normalize=self.normalize)
        require_positive(max_pause=self.max_pause, max_clip_frames=self.max_clip_frames)
        if self.max_pause is not None and not self.vad:
            raise UserError("max_pause is set, but it takes the VAD to find pauses. Turn vad on.")

    @property
    def fbank(self) -> Fbank:
        return FBANKS[self.features]

    @property
    def max_seconds(self) -> float:
        return self.fbank.samples(self.max_clip_frames) / SAMPLE_RATE

    def stretches(self, samples: Samples) -> Ints:
        """[stretches, 2]: the samples to keep."""
        return find_speech(samples, self.max_pause) if self.vad else np.array([[0, len(samples)]])
