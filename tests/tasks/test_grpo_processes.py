"""Promises 2 and 3 for GRPO, with sampled rollouts, on real processes."""

import json
import signal

import pytest

from tests.harness.launch import launch, succeed
from tests.harness.promises import Runs, metrics
from tests.harness.tiny import SGD, WITH_DROPOUT, write_jsonl
from tests.tasks.chats import BYTES
from tests.tasks.judges import prompts, stopping_model

pytestmark = pytest.mark.slow


def grpo_config(folder):
    """Three steps a rollout, a reference, several windows an epoch, and a run that goes on past its first epoch."""
    records = prompts(16)
    for number in range(2):
        write_jsonl(folder / "data" / f"{number}.jsonl", records[number::2])
    stopping_model(WITH_DROPOUT).save_pretrained(folder / "base")
    BYTES.save_pretrained(folder / "base")
    model = {"model": str(folder / "base"), "optimizer": SGD, "learning_rate": 0.05, "beta": 0.1, "epsilon": 0.02}
    model |= {"reward_funcs": ["tests.tasks.judges.capitals", "lightning_llm.length_reward"]}
    model |= {"num_generations": 3, "max_completion_length": 8, "num_iterations": 3}
    data = {"train": str(folder / "data"), "val_size": 3, "max_length": 64, "batch_tokens": 90}
    data |= {"batches_per_step": 4, "window_size": 700, "cache_dir": str(folder / "cache")}
    return {
        "model": {"class_path": "lightning_llm.GRPOModule", "init_args": model},
        "data": {"class_path": "lightning_llm.GRPODataModule", "init_args": data},
        "trainer": {"max_steps": 11, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 4,
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    runs = Runs(folder, grpo_config(folder))
    rows = metrics(runs.unbroken)
    assert rows[-1]["epoch"] > 0
    assert all(row["train/grad_norm"] > 0 for row in rows)
    assert any(row["train/clip_ratio"] for row in rows)
    return runs


def completions(run):
    return [json.loads(line)["completion"] for line in (run / "samples.jsonl").read_bytes().splitlines()]


def test_any_number_of_ranks_and_workers_samples_the_same_and_reaches_the_same_weights(runs, tmp_path):
    runs.check_hardware(tmp_path, processes=3, workers=1)
    assert completions(tmp_path) == completions(runs.unbroken) != []


@pytest.mark.parametrize(("where", "before", "after"), [("batch:2", 2, 3), ("save:7", 1, 2)])
def test_a_run_that_is_killed_within_a_rollout_or_between_two_resumes_on_other_ranks(
    runs, tmp_path, where, before, after
):
    runs.check_kill_and_resume(tmp_path, where, before, after)
    assert completions(tmp_path) == completions(runs.unbroken)


def test_a_run_that_is_preempted_within_a_rollout_resumes_on_one_rank(runs, tmp_path):
    outcome = launch(runs.command(tmp_path), 2, env={"KILL": "SIGTERM:6"}, wait_for_all=True)
    assert "Saved after step 7" in outcome.output
    succeed(runs.command(tmp_path))
    runs.check_equal(tmp_path)


@pytest.mark.acceptance
def test_a_run_that_is_killed_between_two_turns_of_a_rollout_resumes_exactly(tmp_path):
    from tests.harness.tasks import task_config

    runs, run = Runs(tmp_path, task_config("grpo with tools", tmp_path)), tmp_path / "run"
    outcome = launch(runs.command(run, "--trainer.callbacks+=tests.tasks.judges.DieBetweenTurns"), 2)
    assert -signal.SIGKILL in outcome.codes
    assert "after step 2" in succeed(runs.command(run))
    runs.check_equal(run)
    assert all(row["train/tools/call_frequency"] > 0 for row in metrics(run))


@pytest.mark.parametrize(
    ("config", "strategy"),
    [("CONVOLVING", "fsdp"), pytest.param("BLOOM", "deepspeed_zero3", marks=pytest.mark.acceptance)],
)
def test_sharded_ranks_stay_in_step_where_one_batch_must_end_before_the_next(tmp_path, config, strategy):
    """These models use transformers' cache. One rank has two groups to sample, and the other one."""
    from tests.harness import tasks

    settings = {"model": None, "model_config": getattr(tasks, config), "generation_batch_size": 3, "num_iterations": 1}
    config = tasks.task_config("grpo", tmp_path, beta=0.0, **settings) | {"trainer": {"max_steps": 2}}
    config["data"]["init_args"]["tokenizer"] = "bytes"
    runs = Runs(tmp_path, config)
    succeed(runs.command(tmp_path / "run", tasks.overlay(strategy)), 2)
    runs.check_equal(tmp_path / "run")
