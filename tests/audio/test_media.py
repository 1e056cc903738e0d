"""m4a and webm."""

import numpy as np
import pytest
import soxr

from lightning_llm.audio.reading import AudioReader, Clip, UnusableAudio
from lightning_llm.demos.speech import speak
from tests.audio.clips import RATE, write_media

SIGNAL = speak("open the door and stop and go left " * 3, 0)
KINDS = [("m4a", "aac", 44_100), ("m4a", "aac", 16_000), ("m4a", "alac", 16_000), ("webm", "libopus", 48_000)]


def read(*clip):
    with AudioReader() as reader:
        return reader.read(Clip(*clip), 60)


def write(folder, suffix, codec, rate, **options):
    return write_media(folder / f"a.{suffix}", soxr.resample(SIGNAL, RATE, rate), codec, rate, **options)


def lag_and_likeness(samples, expected):
    products = np.correlate(np.pad(samples, 40), expected[: len(samples)])
    return products.argmax() - 40, products.max() / np.linalg.norm(samples) / np.linalg.norm(expected[: len(samples)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_its_bytes_and_a_stretch_of_it_give_the_signal_in_its_place(kind, tmp_path):
    path = write(tmp_path, *kind)
    whole = read(str(path))
    assert 0 <= len(whole) - len(SIGNAL) + 1 < 1100
    assert np.array_equal(read(path.read_bytes()), whole)
    for offset in (0, 0.3, 7.25):
        stretch = read(str(path), offset, 1.5)
        lag, likeness = lag_and_likeness(stretch, SIGNAL[round(offset * RATE) :])
        assert (len(stretch), abs(lag) <= (16 if kind[0] == "webm" else 0), likeness > 0.95) == (24_000, True, True)
    with pytest.raises(UnusableAudio, match="empty audio"):
        read(str(path), 50, 1)


@pytest.mark.parametrize(("kind", "options"), [(KINDS[0], {}), (KINDS[0], {"movflags": "faststart"}), (KINDS[3], {})])
@pytest.mark.parametrize("kept", [0.001, 0.6])
def test_a_cut_file_is_never_taken_for_a_whole_one(kind, options, kept, tmp_path):
    content = write(tmp_path, *kind, **options).read_bytes()
    with pytest.raises(UnusableAudio, match=r"cut audio|corrupt audio"):
        read(content[: int(len(content) * kept)])
