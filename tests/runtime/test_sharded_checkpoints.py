"""A sharded run goes on with another number of ranks or another strategy, or says why it cannot."""

import os
import pickle
import re
import shutil

import pytest
import torch

from lightning_llm import PretrainModule, UserError
from lightning_llm.runtime.checkpoints import find_checkpoint
from lightning_llm.runtime.strategies.folder import LAYOUT, read_meta, write_meta
from lightning_llm.runtime.strategies.shard_files import read_whole
from tests.harness.launch import launch, succeed
from tests.harness.promises import metrics
from tests.harness.tasks import overlay
from tests.harness.tiny import check_same_weights, exported

pytestmark = pytest.mark.slow
ADAM = {"optimizer": None, "learning_rate": 1e-3}


@pytest.mark.parametrize(
    ("task", "settings", "before", "after"),
    [
        ("pretraining", ADAM, ("fsdp", 2), ("fsdp", 3)),
        pytest.param("dpo with lora", {}, ("fsdp", 3), ("fsdp", 1), marks=pytest.mark.acceptance),
        ("pretraining", ADAM, ("fsdp", 2), ("ddp", 1)),
        ("pretraining", ADAM, ("ddp", 1), ("fsdp", 2)),
        ("pretraining", ADAM, ("deepspeed_zero1", 2), ("deepspeed_zero2", 3)),
        pytest.param(
            "sft with lora", ADAM, ("deepspeed_zero2", 2), ("deepspeed_zero2", 1), marks=pytest.mark.acceptance
        ),
        ("pretraining", ADAM, ("deepspeed_zero3", 2), ("deepspeed_zero3", 3)),
        pytest.param(
            "sft with lora", ADAM, ("deepspeed_zero3", 2), ("deepspeed_zero3", 1), marks=pytest.mark.acceptance
        ),
    ],
)
def test_a_run_resumes_on_other_hardware_to_the_same_weights(runs_of, task, settings, before, after, tmp_path):
    runs = runs_of(task, **settings)
    runs.kill(tmp_path, "batch:3", before[1], overlay(before[0]))
    assert "after step 2" in succeed(runs.command(tmp_path, overlay(after[0])), after[1])
    runs.check_equal(tmp_path)


@pytest.fixture(scope="module", params=["deepspeed_zero3", "fsdp"])
def finished(request, runs_of, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    succeed(runs_of("pretraining").command(run, overlay(request.param)), 2)
    return run, request.param


@pytest.mark.parametrize("finished", ["deepspeed_zero3"], indirect=True)
@pytest.mark.parametrize(
    ("strategy", "ranks", "message"),
    [
        ("deepspeed_zero3", 1, r"saved by 2 rank\(s\) and there are now 1.*Resume it on 2 rank\(s\).*export it"),
        ("deepspeed_zero2", 2, "stage was 3 and is now 2"),
        ("fsdp", 2, "started with DeepSpeed"),
        ("ddp", 1, "started with DeepSpeed"),
    ],
)
def test_a_resume_that_deepspeed_cannot_convert_is_refused(runs_of, finished, strategy, ranks, message):
    run, _ = finished
    before = sorted(run.rglob("*"))
    outcome = launch(runs_of("pretraining").command(run, overlay(strategy), "--trainer.max_steps=9"), ranks)
    assert outcome.codes[0] == 1
    assert re.search(message, outcome.output), outcome.output
    assert "Traceback" not in outcome.output
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("deepspeed_zero3", 3)])
def test_any_strategy_validates_any_checkpoint(runs_of, finished, strategy, ranks):
    runs = runs_of("pretraining")
    output = succeed(["validate", *runs.command(finished[0], overlay(strategy))[1:]], ranks)
    found = float(re.search(r"val/loss\D+(\d\.\d+)", output)[1])
    assert found == pytest.approx(metrics(runs.unbroken)[-1]["val/loss"], abs=1e-4)
    assert "sync_dist" not in output


def test_a_finished_run_says_so_and_exports_again(runs_of, finished, tmp_path):
    runs, run = runs_of("pretraining"), shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(run / "model")
    assert "already finished" in succeed(runs.command(run, overlay(finished[1])), 2)
    runs.check_weights(run)


def test_a_module_loads_from_a_folder_of_shards(finished, tmp_path):
    module = PretrainModule.load_from_checkpoint(finished[0] / "checkpoints" / "step-5.ckpt")
    assert module.model.lm_head.weight is module.model.get_input_embeddings().weight
    module.export(tmp_path)
    check_same_weights(exported(tmp_path), exported(finished[0] / "model"), 0)


def test_a_folder_with_a_cut_shard_is_passed_over(finished, tmp_path, capsys):
    run = shutil.copytree(finished[0], tmp_path / "run")
    files = (run / "checkpoints" / "step-5.ckpt").glob("*/*")
    os.truncate(max(files, key=os.path.getsize), 100)
    assert find_checkpoint(run).name == "step-4.ckpt"
    assert "step-5.ckpt is cut short" in capsys.readouterr().err


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_shard_cannot_run_code(finished, tmp_path):
    folder = shutil.copytree(finished[0] / "checkpoints" / "step-5.ckpt", tmp_path / "step-5.ckpt")
    for path in folder.glob("zero/*.pt"):
        torch.save(MakesFolder(tmp_path / "ran"), path)
    for path in folder.glob("fsdp/.metadata"):
        path.write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    meta = torch.load(folder / "meta.pt")
    write_meta(folder, meta, meta[LAYOUT])
    assert read_meta(folder)["global_step"] == 5
    with pytest.raises(UserError, match="holds more than tensors"):
        read_whole(folder)
    assert not (tmp_path / "ran").exists()
