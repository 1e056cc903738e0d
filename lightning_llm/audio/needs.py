"""What a speech model asks of its data."""

from dataclasses import dataclass
from typing import Literal

from lightning_llm.audio.error_rates import Normalizer
from lightning_llm.audio.features import BINS
from lightning_llm.audio.languages import Prompt


@dataclass(frozen=True)
class Needs:
    """The defaults are those of a module that says nothing."""

    family: Literal["own", "ctc", "whisper"] = "own"
    """The last two are transformers' models, which are given waveforms and compute their own features."""
    bins: int = BINS
    """Of those features. A model that hears the waveform itself has none."""
    window: int = 0
    """The frames that the model pads every clip to, and that no clip may exceed."""
    prompt: Prompt | None = None
    learns_characters: bool = False
    """Whether the characters that only the data has may be added to its tokenizer."""
    normalizer: Normalizer | None = None
