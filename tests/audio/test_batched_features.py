"""Features that are computed for a whole batch on its device."""

from random import Random

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from lightning_llm import ASRDataModule, ASRDataset, ASRModule
from lightning_llm.audio.batched_features import mel_of, whisper
from lightning_llm.audio.batches import pad_waveforms
from lightning_llm.audio.frontend import Frontend
from tests.audio.clips import TINY, write_clips
from tests.audio.test_features import ORACLES, read
from tests.harness.tiny import check_same_weights, trainer

send = torch.Tensor.cpu


@pytest.fixture
def real_clips(real_data):
    paths = [*real_data.glob("speech/sentences/audio/*"), *real_data.glob("speech/fsdd/recordings/*_10.wav")]
    return [read(str(path)) for path in Random(0).sample(sorted(paths), 12)]


@pytest.mark.parametrize("name", ORACLES)
def test_each_clip_of_a_padded_batch_matches_its_oracle_even_under_autocast(real_clips, name):
    batch = pad_waveforms(real_clips, Frontend(name).fbank)
    with torch.autocast("cpu"):
        mel = mel_of(batch, Frontend(name), send)
    for row, length, samples in zip(mel, batch["mel_lengths"], real_clips, strict=True):
        np.testing.assert_allclose(row[:length], ORACLES[name](samples), atol=1e-3, rtol=0)
        assert not row[length:].any()


@pytest.mark.parametrize("bins", [80, 128])
def test_whispers_features_are_those_of_its_extractor(real_clips, bins):
    extractor, waveforms = WhisperFeatureExtractor(bins), pad_waveforms(real_clips[:3], Frontend().fbank)["waveforms"]
    expected = extractor(real_clips[:3], sampling_rate=16_000).input_features
    np.testing.assert_allclose(whisper(torch.from_numpy(waveforms), extractor, send).mT, expected, atol=1e-4)


@pytest.mark.parametrize(("features", "normalize"), [("kaldi", "per_bin"), ("slaney", "per_clip"), ("kaldi", "none")])
def test_trimmed_and_augmented_batches_are_those_of_the_loader(tmp_path, features, normalize):
    options = {"vad": True, "speeds": [0.9, 1.1], "time_masks": 2, "frequency_masks": 2, "batch_frames": 500}
    options |= {"manifest": write_clips(tmp_path, 8)[0], "features": features, "normalize": normalize}
    for ours, theirs in zip(ASRDataset(**options, features_on_device=True), ASRDataset(**options), strict=True):
        torch.testing.assert_close(mel_of(ours, Frontend(features, normalize), send), theirs["mel"], atol=2e-3, rtol=0)


def test_the_conformer_takes_the_same_steps_wherever_its_features_are_computed(tmp_path):
    manifest, weights = write_clips(tmp_path, 8)[0], []
    for on_device in (False, True):
        torch.manual_seed(0)
        module = ASRModule(model_config=TINY, optimizer="SGD", learning_rate=0.01)
        data = ASRDataModule(manifest, batch_frames=500, time_masks=1, features_on_device=on_device)
        trainer(tmp_path, max_steps=2).fit(module, datamodule=data)
        weights.append(module.model.state_dict())
    check_same_weights(*weights, 1e-4)
