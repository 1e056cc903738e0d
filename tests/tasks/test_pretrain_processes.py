"""Promises 2 and 3 for pretraining, on real processes."""

import random
import shutil
import subprocess
import sys
import time

import pytest
import torch

from tests.harness.launch import launch, succeed
from tests.harness.promises import Runs, metrics
from tests.harness.tiny import SGD, WITH_DROPOUT, documents, write_jsonl

pytestmark = pytest.mark.slow
STEPS = 26


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three windows an epoch, with duplicates across them, dropout on, and a run that ends inside its third epoch."""
    folder = tmp_path_factory.mktemp("pretrain")
    texts = documents(90)
    for number in range(6):
        write_jsonl(folder / "corpus" / f"{number}.jsonl", texts[number * 15 : number * 15 + 15] + texts[number::30])
    model = {"model_config": WITH_DROPOUT, "optimizer": SGD, "learning_rate": 0.1, "warmup_steps": 3}
    data = {"train": str(folder / "corpus"), "val_size": 5, "max_length": 32, "batch_tokens": 64}
    data |= {"batches_per_step": 4, "window_size": 1800, "cache_dir": str(folder / "cache")}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": model},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data},
        "trainer": {"max_steps": STEPS, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 4,
        "keep_checkpoints": None,
    }
    return Runs(folder, config)


@pytest.fixture(scope="module")
def edges(runs):
    """The first step after which a window ends, and the first after which an epoch does."""
    cursors = {
        step: torch.load(runs.unbroken / "checkpoints" / f"step-{step}.ckpt")["PretrainDataModule"]["cursor"]["start"]
        for step in range(1, STEPS + 1)
    }
    assert cursors[STEPS]["epoch"] == 2
    window = min(step for step, start in cursors.items() if start["window"] == 1)
    return {"window": window, "epoch": min(step for step, start in cursors.items() if start["epoch"] == 1)}


@pytest.mark.parametrize(("processes", "workers"), [(1, 2), (2, 0), (2, 2), (3, 0), (3, 2), (5, 0)])
def test_any_number_of_ranks_and_workers_reaches_the_same_weights(runs, tmp_path, processes, workers):
    runs.check_hardware(tmp_path, processes, workers)


@pytest.mark.parametrize(
    ("where", "before", "after"),
    [
        ("batch:0", 2, 1),
        ("save:1", 1, 2),
        ("batch:1", 1, 3),
        ("batch:{window}", 2, 3),
        ("save:{window}", 3, 1),
        ("batch:{epoch}", 3, 2),
        ("save:{epoch}", 2, 1),
        ("save:8", 1, 2),
        ("batch:8", 2, 1),
        (f"save:{STEPS}", 2, 3),
        ("export:0", 2, 1),
    ],
)
def test_a_killed_run_resumes_on_other_ranks_to_the_same_weights(runs, edges, tmp_path, where, before, after):
    runs.check_kill_and_resume(tmp_path, where.format(**edges), before, after)


def test_kills_at_random_moments_change_nothing(runs, tmp_path):
    rng = random.Random(0)
    for progress in range(0, STEPS - 4, 4):
        moment = []

        def soon_after_checkpoint(step=progress + 1, moment=moment):
            if not moment and (tmp_path / "checkpoints" / f"step-{step}.ckpt").exists():
                moment.append(time.monotonic() + rng.uniform(0, 0.05))
            return bool(moment) and time.monotonic() > moment[0]

        launch(runs.command(tmp_path), rng.randint(1, 3), kill_when=soon_after_checkpoint)
    succeed(runs.command(tmp_path), 2)
    runs.check_equal(tmp_path)


@pytest.mark.parametrize("stop", ["window", "epoch", None])
def test_a_finished_run_says_so_and_goes_on_when_max_steps_is_raised(runs, edges, tmp_path, stop):
    short = runs.command(tmp_path, f"--trainer.max_steps={edges.get(stop, 16)}")
    succeed(short, 2)
    assert "has already finished" in succeed(short, 1)
    succeed(runs.command(tmp_path), 3)
    ours, theirs = metrics(tmp_path), metrics(runs.unbroken)
    assert [row["train/loss"] for row in ours] == pytest.approx([row["train/loss"] for row in theirs], abs=1e-4)
    runs.check_weights(tmp_path)


def test_a_resume_without_the_ledger_or_the_cache_rebuilds_them(runs, edges, tmp_path):
    runs.kill(tmp_path, f"batch:{edges['window'] + 1}", 1)
    shutil.rmtree(tmp_path / "data_state")
    assert "Reading those again" in succeed(runs.command(tmp_path, f"--data.cache_dir={tmp_path / 'cache'}"), 2)
    runs.check_equal(tmp_path)


def test_the_command_starts_its_own_ranks_and_reports_their_fault_once(runs, tmp_path):
    command = [sys.executable, "-m", "lightning_llm", *runs.command(tmp_path, "--trainer.devices=2")]
    command.append("--trainer.accelerator=cpu")
    subprocess.run(command, check=True, timeout=200, capture_output=True)
    runs.check_equal(tmp_path)
    refused = subprocess.run([*command, "--data.seed=1"], timeout=200, capture_output=True, text=True)
    assert refused.returncode == 1
    assert refused.stderr.count("seed was 0 and is now 1") == 1
    assert "Traceback" not in refused.stderr
