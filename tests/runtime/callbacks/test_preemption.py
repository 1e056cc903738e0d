"""Signals, torchrun and SLURM, on real processes."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lightning_llm import UserError
from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from lightning_llm.runtime.launch import require_matching_processes
from tests.harness.launch import launch, succeed
from tests.harness.promises import Runs, metrics
from tests.harness.slurm import free_port, running_cluster, wait_until
from tests.harness.tiny import SGD, WITH_DROPOUT, documents, write_jsonl

SLOW_RANK = "--trainer.callbacks+=tests.harness.faults.SlowLastRank"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    model = {"model_config": WITH_DROPOUT, "optimizer": SGD, "learning_rate": 0.1}
    data = {"train": str(write_jsonl(folder / "a.jsonl", documents(200))), "val_size": 5, "window_size": 3000}
    data |= {"max_length": 32, "batch_tokens": 64, "batches_per_step": 4}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": model},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data},
        "trainer": {"max_steps": 40, "accelerator": "cpu"},
        "validate_every": 25,
    }
    return Runs(folder, config)


def checkpoints(run):
    return [path.name for path in (run / "checkpoints").glob("*")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "processes", "workers"), [("SIGUSR1", 3, 0), ("SIGTERM", 2, 2), ("SIGTERM", 1, 0)])
def test_a_signal_to_one_rank_in_mid_step_saves_once_and_stops_all(runs, tmp_path, name, processes, workers):
    command = runs.command(tmp_path, SLOW_RANK, f"--data.num_workers={workers}")
    stopped = launch(command, processes, env={"KILL": f"{name}:6"}, wait_for_all=True)
    assert stopped.codes == [128 + getattr(signal, name)] * processes, stopped.output
    assert checkpoints(tmp_path) == ["step-7.ckpt"]
    assert "Traceback" not in stopped.output
    succeed(runs.command(tmp_path), 1)
    runs.check_equal(tmp_path)


@pytest.mark.slow
def test_a_signal_during_start_up_requeues_the_job(runs, tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    env = os.environ | {"SLURM_JOB_ID": "42", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, "-X", "importtime", "-m", "lightning_llm", *runs.command(tmp_path / "run")]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGUSR1)
        process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGUSR1
    assert (tmp_path / "asked").read_text() == "requeue 42\n"


@pytest.mark.slow
def test_torchrun_reaches_the_weights_of_one_process(runs, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "lightning_llm"]
    subprocess.run([*command, *runs.command(tmp_path, "--trainer.devices=2")], check=True, timeout=240)
    runs.check_equal(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_slurm_job_that_is_signalled_requeues_and_ends_with_the_unbroken_weights(runs, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    # These nodes have no GPUs, and sbatch has no way to take that request back.
    lines = (shipped_configs() / "slurm" / "fit.sbatch").read_text().splitlines(keepends=True)
    (script := tmp_path / "fit.sbatch").write_text("".join(line for line in lines if "--gpus" not in line))
    with running_cluster() as cluster:
        cluster.environment["LIGHTNING_LLM_CACHE"] = f"{tmp_path}/cache-%n"
        sizes = ["--ntasks-per-node=1", "--cpus-per-task=1", f"--output={log}"]
        job = cluster.run("sbatch", "--parsable", *sizes, script, *runs.command(run, SLOW_RANK)[1:])
        wait_until(lambda: (run / "metrics.csv").exists() and len(metrics(run)) > 2)
        assert "mem=32000M" in cluster.job(job)["TRES"]
        cluster.run("scancel", "--signal=USR1", job)
        wait_until(lambda: cluster.job(job)["JobState"] == "PENDING", 60)
        assert len(checkpoints(run)) == 1
        assert not (run / "model").exists()
        cluster.run("scontrol", "update", f"job={job}", "StartTime=now")
        wait_until(lambda: cluster.job(job)["JobState"] in ("COMPLETED", "FAILED"), 240)
        assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("COMPLETED", "1"), log.read_text()
        array = ["--array=0-1", "--cpus-per-task=1", f"--output={log}", "--open-mode=append"]
        prepare = [shipped_configs() / "slurm" / "prepare.sbatch", f"--config={runs.config}"]
        cluster.run("sbatch", *array, *prepare, f"--data.cache_dir={tmp_path / 'ahead'}")
        wait_until(lambda: not cluster.run("squeue", "--noheader"), 240)
    runs.check_equal(run)
    assert len(list((tmp_path / "ahead").rglob("*.arrow"))) == len(list((tmp_path / "cache-n1").rglob("*.arrow")))
    assert all(list((tmp_path / f"cache-{node}").rglob("*.arrow")) for node in ("n1", "n2"))


@pytest.mark.slow
def test_a_job_that_leaves_within_its_grace_time_is_requeued_and_one_that_is_told_to_end_is_not(tmp_path):
    program = (
        "from lightning_llm.runtime.callbacks.signals import *; SignalWatch(); print('up', flush=True); time.sleep(99)"
    )
    (tmp_path / "wait.py").write_text(program)

    def started(name):
        script = f"--wrap=srun {sys.executable} {tmp_path / 'wait.py'}"
        job = cluster.run("sbatch", "--parsable", "--requeue", f"--output={tmp_path / name}", script)
        wait_until(lambda: (tmp_path / name).exists() and "up" in (tmp_path / name).read_text(), 60)
        return job

    def fate(job):
        wait_until(lambda: cluster.job(job)["JobState"] not in ("RUNNING", "COMPLETING"), 60)
        return cluster.job(job)["Restarts"]

    with running_cluster() as cluster:
        cluster.run("scancel", "--signal=TERM", ended := started("ended"))
        assert fate(ended) == "0"
        preempted = started("preempted")
        cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        assert fate(preempted) == "1"


def test_a_batch_script_that_forgets_srun_is_told_so_and_does_not_hang(monkeypatch):
    for name, value in {"NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": "0", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    trainer = SimpleNamespace(num_devices=2, num_nodes=1)
    with pytest.raises(UserError, match="Put srun before the command"):
        require_matching_processes(trainer)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    require_matching_processes(trainer)


@pytest.mark.parametrize(
    "launcher",
    [
        {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "job"},
        {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
    ],
)
def test_more_processes_than_devices_are_explained_at_the_start(tmp_path, monkeypatch, capsys, launcher):
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    config = f"--config={shipped_configs() / 'pretrain.yaml'}"
    with pytest.raises(SystemExit):
        main(["fit", config, "--trainer.devices=1", f"--trainer.default_root_dir={tmp_path}"])
    assert "set trainer.devices to 2 and trainer.num_nodes to 2" in capsys.readouterr().err


def test_a_run_gives_the_signal_handlers_back(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    corpus = write_jsonl(tmp_path / "a.jsonl", documents(9))
    overrides = [
        f"--data.train={corpus}",
        "--data.val_size=null",
        "--model.sample_prompts=null",
        "--trainer.max_steps=1",
    ]
    main(
        ["fit", f"--config={shipped_configs() / 'pretrain.yaml'}", f"--trainer.default_root_dir={tmp_path}", *overrides]
    )
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)] == before
