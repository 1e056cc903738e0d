"""Whisper and wav2vec2 on real processes: any number of them, any strategy, and a kill."""

import pytest

from tests.audio.clips import write_clips
from tests.audio.models import MODELS
from tests.harness.launch import succeed
from tests.harness.promises import Runs, metrics
from tests.harness.tasks import SHARDED, overlay
from tests.harness.tiny import SGD

pytestmark = pytest.mark.slow
WHISPER = {"language": "en", "lora": {"r": 2, "lora_dropout": 0.1}, "model_kwargs": {"apply_spec_augment": True}}
SETTINGS = {"whisper": (WHISPER, {"time_masks": 1}), "wav2vec2": ({}, {"tokenizer": "chars"})}


@pytest.fixture(scope="module", params=SETTINGS)
def runs(request, tmp_path_factory):
    """With dropout and the models' own masks, over more than one epoch."""
    folder, (model, data) = tmp_path_factory.mktemp("asr"), SETTINGS[request.param]
    model = model | {"model": MODELS[request.param](folder / "base"), "optimizer": SGD, "learning_rate": 0.02}
    data = data | {"train": str(write_clips(folder, 17)[0]), "val_size": 5, "batch_frames": 700, "batches_per_step": 3}
    config = {
        "model": {"class_path": "lightning_llm.ASRModule", "init_args": model | {"beam_size": 2}},
        "data": {"class_path": "lightning_llm.ASRDataModule", "init_args": data | {"speeds": [0.9, 1.1]}},
        "trainer": {"max_steps": 5, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 3,
    }
    return Runs(folder, config)


def test_a_run_that_is_killed_on_one_process_resumes_on_two_to_the_same_weights(runs, tmp_path):
    runs.check_kill_and_resume(tmp_path, "batch:2", 1, 2)
    assert "val/wer" in metrics(tmp_path)[-1]


@pytest.mark.acceptance
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1)])
def test_a_kill_in_a_save_changes_nothing(runs, tmp_path, before, after):
    runs.check_kill_and_resume(tmp_path, "save:3", before, after)


@pytest.mark.parametrize(
    "strategy", [pytest.param(each, marks=[pytest.mark.acceptance] * (each != "fsdp")) for each in SHARDED]
)
def test_a_sharded_run_reaches_the_same_weights_and_error_rates(runs, tmp_path, strategy):
    succeed(runs.command(tmp_path, overlay(strategy), "--trainer.precision=32-true"), 2)
    runs.check_equal(tmp_path)
