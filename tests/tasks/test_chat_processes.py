"""Promises 2 and 3 for SFT, distillation and DPO, on real processes."""

import pytest

from tests.harness.launch import succeed
from tests.harness.promises import Runs, metrics
from tests.harness.tiny import SGD, WITH_DROPOUT, write_jsonl
from tests.tasks.chats import conversations, pairs, saved_model

pytestmark = pytest.mark.slow
STEPS = 12


@pytest.fixture(scope="module", params=["SFT", "SFT with a teacher", "DPO", "DPO with LoRA"])
def runs(request, tmp_path_factory):
    """Several windows an epoch, dropout in the config, and a run that goes on past its first epoch."""
    folder, task = tmp_path_factory.mktemp("chat"), request.param[:3]
    records = conversations(40) if task == "SFT" else pairs(40)
    for number in range(4):
        write_jsonl(folder / "data" / f"{number}.jsonl", records[number::4])
    model = {"model": saved_model(folder / "base", WITH_DROPOUT), "optimizer": SGD, "learning_rate": 0.05}
    model |= {"lora": {"r": 2, "lora_dropout": 0.1}} if "LoRA" in request.param else {}
    model |= {"teacher": saved_model(folder / "teacher", WITH_DROPOUT, seed=1)} if "teacher" in request.param else {}
    data = {"train": str(folder / "data"), "val_size": 3, "max_length": 128, "batch_tokens": 160}
    data |= {"batches_per_step": 4, "window_size": 3000, "cache_dir": str(folder / "cache")}
    config = {
        "model": {"class_path": f"lightning_llm.{task}Module", "init_args": model},
        "data": {"class_path": f"lightning_llm.{task}DataModule", "init_args": data},
        "trainer": {"max_steps": STEPS, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 4,
    }
    runs = Runs(folder, config)
    assert metrics(runs.unbroken)[8]["epoch"] > 0
    return runs


def test_any_number_of_ranks_and_workers_reaches_the_same_weights(runs, tmp_path):
    runs.check_hardware(tmp_path, processes=3, workers=2)


@pytest.mark.parametrize(("where", "before", "after"), [("batch:2", 1, 2), ("save:9", 2, 1)])
def test_a_killed_run_resumes_on_other_ranks_to_the_same_weights(runs, tmp_path, where, before, after):
    runs.check_kill_and_resume(tmp_path, where, before, after)


@pytest.mark.parametrize("runs", ["DPO"], indirect=True)
def test_the_ranks_together_score_each_pair_with_the_reference_once(runs, tmp_path):
    succeed(runs.command(tmp_path, "--trainer.callbacks+=tests.tasks.chats.CountReference"), 2)
    assert (tmp_path / "scored").read_text().count("\n") == 2 * 40
