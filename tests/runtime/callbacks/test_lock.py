"""Two jobs never share a run folder, and a dead one keeps nobody out."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder, UserError
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, documents, trainer, write_jsonl


@pytest.fixture
def fit(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(30))

    def run(steps, **hooks):
        fitting = trainer(tmp_path / "run", max_steps=steps, callbacks=[RunFolder(), LambdaCallback(**hooks)])
        fitting.fit(PretrainModule(model_config=LLAMA), PretrainDataModule(corpus, max_length=32, batch_tokens=32))

    return run


@pytest.fixture(params=["same node", "other node"])
def node(request, monkeypatch):
    """Every job on another node sees other processes, and has a `flock` that succeeds for everyone."""
    if request.param == "other node":
        monkeypatch.setattr("lightning_llm.runtime.callbacks.lock._machine", lambda: os.urandom(8).hex())
        monkeypatch.setattr("lightning_llm.runtime.callbacks.lock._SECONDS_OF_SILENCE", 2)
        monkeypatch.setattr("fcntl.flock", lambda *_: None)


def test_a_second_job_stops_and_names_the_first(tmp_path, fit, node, monkeypatch):
    def start_second(fitting, *_):
        if fitting.global_step == 2:
            monkeypatch.setenv("SLURM_JOB_ID", "42")
            with pytest.raises(UserError, match=rf"in use by SLURM job 41 \(process {os.getpid()} on "):
                fit(1)

    monkeypatch.setenv("SLURM_JOB_ID", "41")
    fit(3, on_train_batch_start=start_second)
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2, 3]
    assert not list((tmp_path / "run").glob(".*"))


def lock_and_die(folder):
    """Returns the dead job, which nobody has waited for yet."""
    from lightning_llm.runtime.callbacks.lock import RunLock

    if (child := os.fork()) == 0:
        try:
            RunLock(folder)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert list(folder.glob(".lock*"))
    return child


def test_a_killed_job_does_not_block_its_successor(tmp_path, fit, node):
    child = lock_and_die(tmp_path / "run")
    fit(1)
    os.waitpid(child, 0)
    assert (tmp_path / "run" / "model").is_dir()
    assert not list((tmp_path / "run").glob(".*"))


def test_of_several_successors_one_gets_the_folder(tmp_path, node):
    from lightning_llm.runtime.callbacks.lock import RunLock

    os.waitpid(lock_and_die(tmp_path), 0)
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(RunLock, tmp_path) for _ in range(4)]
    (winner,) = [attempt.result() for attempt in attempts if attempt.exception() is None]
    winner.require_held()
    winner.release()
    assert sum("is in use by process" in str(attempt.exception()) for attempt in attempts) == 3


@pytest.mark.parametrize("node", ["other node"], indirect=True)
def test_a_job_that_wakes_after_it_was_taken_for_dead_writes_nothing(tmp_path, fit, node, monkeypatch):
    def sleep_through_another_job(fitting, *_):
        if fitting.global_step == 3:
            fit(2)

    monkeypatch.setattr("lightning_llm.runtime.callbacks.lock.RunLock._beat", lambda _: None)
    with pytest.raises(UserError, match="has lost"):
        fit(5, on_train_batch_start=sleep_through_another_job)
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2]
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2.ckpt"]


@pytest.mark.parametrize("node", ["other node"], indirect=True)
def test_a_job_that_wakes_after_its_last_checkpoint_leaves_its_successors_export(tmp_path, fit, node, monkeypatch):
    weights, successors = tmp_path / "run" / "model" / "model.safetensors", []

    def sleep_through_another_job(*_):
        fit(4)
        successors.append(weights.read_bytes())

    monkeypatch.setattr("lightning_llm.runtime.callbacks.lock.RunLock._beat", lambda _: None)
    with pytest.raises(UserError, match="has lost"):
        fit(2, on_train_end=sleep_through_another_job)
    assert successors == [weights.read_bytes()]
