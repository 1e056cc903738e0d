"""`demo://speech`: sentences from a toy formant synthesiser, so that a first speech run downloads nothing.

Each letter is a buzz with two resonances of its own. Pitch, pace, voice, loudness and noise vary from clip to clip.
"""

import wave
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

_CLIPS = 600
_RATE = 16_000
_WORDS = "go stop left right up down yes no red green blue on open close door light the and slow fast"
_LETTERS = sorted(set(_WORDS) - {" "})
_FIRST_FORMANTS = (300, 480, 700, 950)
_SECOND_FORMANTS = (1250, 1600, 2050, 2600, 3300)


def speak(text: str, seed: int) -> NDArray[np.float64]:
    """`text`, of the letters of the demo's words, at 16 kHz with some silence around it."""
    random = Random(seed)
    pitch, pace, voice = random.uniform(90, 220), random.uniform(0.08, 0.11), random.uniform(0.96, 1.04)
    parts = [np.zeros(int(random.uniform(0.1, 0.3) * _RATE))]
    for letter in text:
        size = int(pace * random.uniform(0.9, 1.1) * _RATE)
        parts.append(
            np.zeros(size) if letter == " " else _sound(letter, size, pitch * random.uniform(0.95, 1.05), voice)
        )
    speech = np.concatenate([*parts, parts[0]]) * random.uniform(0.2, 0.7)
    return speech + np.random.default_rng(seed).normal(0, random.uniform(0.0005, 0.003), len(speech))


def _sound(letter: str, size: int, pitch: float, voice: float) -> NDArray[np.float64]:
    second, first = divmod(_LETTERS.index(letter), len(_FIRST_FORMANTS))
    pulses = np.diff(np.arange(size + 1) * pitch // _RATE)
    frequencies = np.fft.rfftfreq(size, 1 / _RATE) / voice
    formants = (_FIRST_FORMANTS[first], _SECOND_FORMANTS[second])
    response = sum(1 / (1 + ((frequencies - formant) / 70) ** 2) for formant in formants)
    sound = np.fft.irfft(np.fft.rfft(pulses) * response, size) * np.hanning(size) ** 0.5
    return np.asarray(sound / np.abs(sound).max())


def clips_in(folder: Path) -> Iterator[dict[str, str]]:
    """Writes each clip as its record is asked for."""
    random = Random(0)
    for number in range(_CLIPS):
        text, name = " ".join(random.choices(_WORDS.split(), k=random.randint(1, 4))), f"audio/{number:03}.wav"
        with wave.open(str(folder / name), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes((speak(text, number) * 32767).astype(np.int16).tobytes())
        yield {"audio_path": name, "transcription": text}
