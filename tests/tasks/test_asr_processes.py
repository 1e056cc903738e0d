"""Promises 2 and 3 for speech, on real processes."""

import pytest
import torch

from tests.audio.clips import TINY, silence, write_audio, write_clips
from tests.harness.launch import succeed
from tests.harness.promises import Runs, metrics, report
from tests.harness.tiny import SGD, write_jsonl

pytestmark = pytest.mark.slow
STEPS = 12


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """VAD, augmentation and dropout on, several windows an epoch, and one manifest of nothing but bad clips."""
    folder = tmp_path_factory.mktemp("asr")
    for number in range(3):
        write_clips(folder / "corpus", 16, seed=number, name=f"{number}.jsonl")
    write_audio(folder / "corpus" / "quiet.wav", silence(1))
    bad = [{"audio_path": name, "transcription": "nothing is said here"} for name in ("quiet.wav", "gone.wav")]
    write_jsonl(folder / "corpus" / "3.jsonl", bad * 8)
    model = {"model_config": TINY, "optimizer": SGD, "learning_rate": 0.02, "warmup_steps": 3}
    data = {"train": str(folder / "corpus"), "val_size": 5, "batch_frames": 500, "batches_per_step": 3}
    data |= {"vad": True, "max_pause": 0.3, "speeds": [0.9, 1.0, 1.1], "frequency_masks": 2, "time_masks": 2}
    data |= {"window_size": "240KB", "cache_dir": str(folder / "cache")}
    config = {
        "model": {"class_path": "lightning_llm.ASRModule", "init_args": model},
        "data": {"class_path": "lightning_llm.ASRDataModule", "init_args": data},
        "trainer": {"max_steps": STEPS, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 4,
        "keep_checkpoints": None,
    }
    return Runs(folder, config)


@pytest.fixture(scope="module")
def edges(runs):
    """The first step after which a window ends, and the first after which an epoch does."""
    paths = {step: runs.unbroken / "checkpoints" / f"step-{step}.ckpt" for step in range(1, STEPS + 1)}
    starts = {step: torch.load(path)["ASRDataModule"]["cursor"]["start"] for step, path in paths.items()}
    return {name: min(step for step, start in starts.items() if start[name]) for name in ("window", "epoch")}


def test_the_run_that_the_others_must_equal_met_the_bad_shard_and_a_second_epoch(runs, edges):
    assert report(runs.unbroken)["dropped"] == {"silent": 8, "missing audio": 8, "held out": 5}
    assert edges["window"] < edges["epoch"] < STEPS
    assert "val/wer" in metrics(runs.unbroken)[-1]


@pytest.mark.parametrize(("processes", "workers"), [(1, 2), (2, 2), (4, 0)])
def test_any_number_of_ranks_and_workers_reaches_the_same_weights(runs, tmp_path, processes, workers):
    runs.check_hardware(tmp_path, processes, workers)


@pytest.mark.parametrize(("where", "before", "after"), [("batch:{window}", 2, 1), ("save:{epoch}", 1, 3)])
def test_a_killed_run_resumes_on_other_ranks_to_the_same_weights(runs, edges, tmp_path, where, before, after):
    runs.check_kill_and_resume(tmp_path, where.format(**edges), before, after)


def test_a_resume_into_an_empty_cache_with_the_feature_cache_on_changes_nothing(runs, edges, tmp_path):
    runs.kill(tmp_path, f"batch:{edges['window'] + 1}", 1)
    succeed(runs.command(tmp_path, f"--data.cache_dir={tmp_path / 'cache'}", "--data.cache_features=true"), 2)
    runs.check_equal(tmp_path)
