"""Every task under every strategy, on real processes, against one process without any."""

import math
import signal
import subprocess
import sys
from itertools import cycle, product

import pytest

from tests.harness.launch import launch, succeed
from tests.harness.promises import metrics, report
from tests.harness.tasks import SHARDED, STEPS, TASKS, overlay
from tests.harness.tiny import check_same_weights, exported

pytestmark = pytest.mark.slow


def every_pair():
    """CI has time for pretraining under every strategy, and for each other task under one."""
    hardest = dict(zip(TASKS, cycle(["deepspeed_zero3", "fsdp", "deepspeed_zero2"]), strict=False))
    for task, strategy in product(TASKS, ["ddp", *SHARDED]):
        in_ci = task == "pretraining" or strategy == hardest[task]
        yield pytest.param(task, strategy, marks=() if in_ci else pytest.mark.acceptance)


@pytest.mark.parametrize(("task", "strategy"), list(every_pair()))
def test_a_killed_and_resumed_run_takes_every_step_of_a_single_process(runs_of, task, strategy, tmp_path):
    """Two ranks share three micro-batches a step, so each accumulates, and one ends with a filler."""
    runs, run = runs_of(task), tmp_path / "run"
    runs.kill(run, "batch:3", 2, overlay(strategy))
    assert "after step 2" in succeed(runs.command(run, overlay(strategy)), 2)
    runs.check_equal(run)
    succeed(["export", run, tmp_path / "export"], None)
    check_same_weights(exported(tmp_path / "export"), exported(run / "model"), 0)


def poison(what, steps):
    arguments = {"what": what, "steps": steps}
    return f"--trainer.callbacks+={ {'class_path': 'tests.harness.faults.PoisonLastRank', 'init_args': arguments} }"


@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_what_is_not_finite_on_one_rank_makes_all_skip_the_step(runs_of, strategy, tmp_path):
    runs, faults = runs_of("pretraining"), [poison("loss", [1]), poison("gradient", [3])]
    succeed(runs.command(tmp_path / "alone", *faults))
    output = succeed(runs.command(tmp_path / "two", overlay(strategy), *faults), 2)
    check_same_weights(exported(tmp_path / "two" / "model"), exported(tmp_path / "alone" / "model"))
    assert report(tmp_path / "two")["skipped_steps"] == 2
    assert "Step 1 is skipped" in output
    assert "at fault begin with" in output


def test_steps_that_are_never_finite_stop_the_run_with_their_records(runs_of, tmp_path):
    runs = runs_of("pretraining")
    command = runs.command(tmp_path, overlay("deepspeed_zero2"), poison("loss", list(range(99))))
    outcome = launch([*command, "--trainer.max_steps=99", "--validate_every=99", "--save_every=99"], 2)
    assert outcome.codes[0] == 1
    (message,) = [line for line in outcome.output.splitlines() if line.startswith("Error")]
    assert "20 steps in a row" in message
    assert "train.jsonl:" in message


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_zero3", "fsdp"])
def test_a_rank_that_dies_ends_the_others(runs_of, strategy, tmp_path):
    command = runs_of("pretraining").command(tmp_path, overlay(strategy))
    first, last = launch(command, 2, env={"KILL": "last rank:1"}, wait_for_all=True).codes
    assert last == -signal.SIGKILL
    assert first not in (0, -signal.SIGKILL)


@pytest.mark.parametrize(
    ("strategy", "setting"),
    [
        ("deepspeed_zero2", "--trainer.strategy.offload_optimizer=true"),
        ("deepspeed_zero3", "--trainer.strategy=deepspeed_stage_3_offload"),
        ("deepspeed_zero1", "--trainer.strategy=deepspeed_stage_2"),
    ],
)
def test_offload_and_the_stock_names_take_the_same_steps(runs_of, strategy, setting, tmp_path):
    runs = runs_of("pretraining")
    succeed(runs.command(tmp_path, overlay(strategy), setting), 2)
    runs.check_equal(tmp_path)


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        ("deepspeed_zero2", "bf16-mixed"),
        ("deepspeed_zero3", "bf16-mixed"),
        ("fsdp", "bf16-mixed"),
        ("fsdp", "bf16-true"),
    ],
)
def test_half_precision_stays_close_to_full_and_starts_dpo_at_ln_2(runs_of, strategy, precision, tmp_path):
    runs = runs_of("dpo")
    succeed(runs.command(tmp_path, overlay(strategy), f"--trainer.precision={precision}"), 2)
    losses = [[row["train/loss"] for row in metrics(run)] for run in (tmp_path, runs.unbroken)]
    assert len(losses[0]) == STEPS
    assert losses[0][0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses[0] == pytest.approx(losses[1], abs=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
@pytest.mark.parametrize("task", TASKS)
def test_all_gpus_in_bf16_follow_the_cpu(runs_of, task, strategy, tmp_path):
    """Dropout draws other numbers on a GPU, so the losses are only close."""
    runs = runs_of(task)
    command = runs.command(tmp_path, overlay(strategy), "--trainer.precision=bf16-mixed", "--trainer.accelerator=cuda")
    subprocess.run([sys.executable, "-m", "lightning_llm", *command], check=True, timeout=280)
    found, expected = (metrics(run)[-1]["train/loss"] for run in (tmp_path, runs.unbroken))
    assert found == pytest.approx(expected, abs=0.2)
