import numpy as np
import pytest
import soundfile
import soxr
import torch

from lightning_llm.audio.features import FBANKS, kaldi, normalise, slaney
from lightning_llm.audio.reading import AudioReader, Clip
from lightning_llm.demos.speech import speak
from tests.audio.clips import encoded


def kaldi_oracle(samples):
    from torchaudio.compliance.kaldi import fbank

    return fbank(torch.from_numpy(samples)[None] * 32768, num_mel_bins=80, dither=0).numpy()


def slaney_oracle(samples):
    from transformers import SpeechT5FeatureExtractor

    return SpeechT5FeatureExtractor()(audio_target=samples, sampling_rate=16_000)["input_values"][0]


ORACLES = {"kaldi": kaldi_oracle, "slaney": slaney_oracle}


def read(audio):
    with AudioReader() as reader:
        return reader.read(Clip(audio), 60)


@pytest.mark.parametrize("name", ORACLES)
def test_features_of_real_clips_match_their_oracle(real_data, name):
    speech = real_data / "speech"
    paths = [*sorted(speech.glob("sentences/audio/*"))[::3], *sorted(speech.glob("fsdd/recordings/*_10.wav"))[::3]]
    assert {soundfile.info(path).samplerate for path in paths} == {8_000, 16_000, 22_050}
    for path in paths:
        samples = read(str(path))
        np.testing.assert_allclose(FBANKS[name].compute(samples), ORACLES[name](samples), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("length", [400, 559, 560, 1023, 1024, 82_160, 82_320])
def test_features_and_their_count_match_the_oracle_at_the_edges_of_frames_and_blocks(name, length):
    samples = (speak("open the door and stop and go left " * 2, 0)[5000 : 5000 + length] + 0.1).astype(np.float32)
    samples[length // 2 :] *= length < 1000
    fbank, expected = FBANKS[name], ORACLES[name](samples)
    np.testing.assert_allclose(fbank.compute(samples), expected, atol=1e-3, rtol=0)
    assert fbank.frames(length) == len(expected)
    assert fbank.frames(fbank.samples(len(expected)) + 1) == len(expected) + 1


def test_a_clip_shorter_than_the_window_has_no_kaldi_frame_and_one_centred_frame():
    samples = np.linspace(0, 1, 200, dtype=np.float32)
    assert (kaldi(samples).shape, slaney(samples).shape) == ((0, 80), (1, 80))


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 44_100, 48_000])
@pytest.mark.parametrize(
    ("container", "subtype", "tolerance"),
    [
        *(("WAV", subtype, 0.02) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("WAV", subtype, 0.3) for subtype in ("PCM_U8", "ULAW", "ALAW")),
        *(("FLAC", subtype, 0.02) for subtype in ("PCM_16", "PCM_24")),
        ("MP3", "MPEG_LAYER_III", 0.5),
        ("OGG", "VORBIS", 0.5),
    ],
)
def test_one_signal_in_any_container_depth_and_rate_gives_the_same_frames(container, subtype, tolerance, rate):
    signal = speak("open the door", 1)[:19_200]
    signal = signal + np.random.default_rng(0).normal(0, 0.03, len(signal))
    expected = kaldi_oracle(signal.astype(np.float32))
    mono = soxr.resample(signal, 16_000, rate)
    for channels in (mono, np.stack([1.25 * mono, 0.75 * mono], axis=1)):
        features = kaldi(read(encoded(channels, rate, container, subtype)))
        assert features.shape == expected.shape
        # The first 55 bins lie below 3.4 kHz, which every one of these rates holds.
        assert np.abs(features - expected)[:, :55].mean() < tolerance


@pytest.mark.parametrize(("how", "axis"), [("per_bin", 0), ("per_clip", None)])
def test_normalised_features_have_zero_mean_and_unit_variance(how, axis):
    features = kaldi(speak("stop", 0).astype(np.float32))
    expected = (features - features.mean(axis)) / features.std(axis)
    normalise(features, how)
    np.testing.assert_allclose(features, expected, atol=1e-3)
