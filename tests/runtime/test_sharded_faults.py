"""What a sharded run leaves behind, and how it ends when its disk fails it."""

import gc
import math
import os
import resource
import signal
import weakref
from functools import partial
from importlib import import_module

import pytest
import torch
from lightning import Callback

from lightning_llm import DPODataModule, DPOModule
from lightning_llm.cli import main
from lightning_llm.core.module.optimizers import place_counters
from lightning_llm.runtime import launch as launching
from lightning_llm.runtime.callbacks.signals import requeue_if_asked
from tests.harness.launch import launch, succeed
from tests.harness.promises import metrics
from tests.harness.tasks import TWO_LAYERS, overlay
from tests.harness.tiny import check_same_weights, exported, trainer, write_jsonl
from tests.runtime.test_strategies_in_python import strategy_of
from tests.tasks.chats import PLAIN_SGD, pairs


class WatchesCopies(Callback):
    def on_train_start(self, trainer, module):
        self.copies = [weakref.ref(owner.model) for owner in (module, module.reference)]


def preferences(folder):
    sizes = {"max_length": 128, "batch_tokens": 160, "batches_per_step": 2, "val_size": 2}
    return DPODataModule(folder / "pairs.jsonl", tokenizer="bytes", **sizes)


def drawn_with(seed):
    torch.manual_seed(seed)
    return DPOModule(model_config=TWO_LAYERS, **PLAIN_SGD)


def resume_and_validate(folder, name):
    """The second module draws other weights, so its reference is right only if it is drawn again."""
    fit = partial(trainer, folder, devices=2, enable_checkpointing=True)
    first = fit(strategy=strategy_of(name), max_steps=1)
    first.fit(drawn_with(0), preferences(folder))
    module, second, watcher = drawn_with(5), fit(strategy=strategy_of(name), max_steps=2), WatchesCopies()
    second.callbacks.append(watcher)
    second.fit(module, preferences(folder), ckpt_path=first.checkpoint_callback.best_model_path)
    gc.collect()
    assert [copy() for copy in watcher.copies] == [None, None]
    (found,) = second.validate(module, preferences(folder), verbose=False)
    module.export(folder / "model")
    (folder / f"loss-{second.global_rank}").write_text(str(found["val/loss"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepspeed_stage_3", "fsdp"])
def test_a_bare_trainer_resumes_lets_go_of_its_shards_and_validates(name, tmp_path):
    write_jsonl(tmp_path / "pairs.jsonl", pairs(14))
    succeed(partial(resume_and_validate, tmp_path, name), 2)
    module, alone = drawn_with(0), trainer(tmp_path, max_steps=2)
    alone.fit(module, preferences(tmp_path))
    module.export(tmp_path / "alone")
    check_same_weights(exported(tmp_path / "model"), exported(tmp_path / "alone"))
    (expected,) = alone.validate(module, preferences(tmp_path), verbose=False)
    assert expected["val/loss"] != pytest.approx(math.log(2), abs=1e-4)
    assert float((tmp_path / "loss-1").read_text()) == pytest.approx(expected["val/loss"], abs=1e-5)


class FillsLastRanksDisk(Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.global_step == 4 and trainer.global_rank == trainer.world_size - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["deepspeed_zero2", "fsdp"])
def test_a_shard_that_cannot_be_written_is_one_message_and_keeps_the_last_checkpoint(runs_of, strategy, tmp_path):
    fault = f"--trainer.callbacks+={__name__}.FillsLastRanksDisk"
    outcome = launch(runs_of("pretraining").command(tmp_path, overlay(strategy), fault), 2)
    assert outcome.codes[0] == 1
    assert "step-4.ckpt cannot be written: File too large" in outcome.output, outcome.output
    assert "Traceback" not in outcome.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2.ckpt"]


@pytest.mark.slow
def test_fsdp_refuses_an_optimiser_that_needs_whole_matrices(runs_of, tmp_path):
    adafactor = "--model.optimizer=torch.optim.Adafactor"
    outcome = launch(runs_of("pretraining").command(tmp_path, overlay("fsdp"), adafactor), 2)
    assert "Error: Adafactor needs whole matrices" in outcome.output, outcome.output


class SignalsInValidation(Callback):
    def on_validation_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGUSR1)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["deepspeed_zero3", "fsdp"])
def test_a_signal_in_a_validation_saves_at_once_and_the_next_start_validates(runs_of, strategy, tmp_path):
    runs = runs_of("pretraining")
    command = runs.command(tmp_path, overlay(strategy), "--save_every=99")
    stopped = launch([*command, f"--trainer.callbacks+={__name__}.SignalsInValidation"], 2, wait_for_all=True)
    assert stopped.codes == [128 + signal.SIGUSR1] * 2, stopped.output
    assert "after step 2" in succeed(command, 2)
    runs.check_equal(tmp_path)


def fit_in_float16(command):
    # DeepSpeed allows it only on a CPU that has instructions for it.
    import_module("deepspeed.accelerator").get_accelerator().is_fp16_supported = lambda: True
    main([*command, "--trainer.precision=16-mixed", "--trainer.devices=2", "--trainer.accelerator=cpu"])


@pytest.mark.slow
def test_zero_in_float16_resumes_and_clips_the_unscaled_gradient(runs_of, tmp_path):
    runs = runs_of("pretraining")
    command = runs.command(tmp_path, overlay("deepspeed_zero2"), "--trainer.strategy.initial_scale_power=10")
    succeed(partial(fit_in_float16, [*command, "--trainer.max_steps=2"]), 2)
    assert "after step 2" in succeed(partial(fit_in_float16, command), 2)
    norms = [[row["train/grad_norm"] for row in metrics(run)] for run in (tmp_path, runs.unbroken)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
    check_same_weights(exported(tmp_path / "model"), exported(runs.unbroken / "model"), 1e-3)


def fit_on_own_disk(folder, command):
    (disk := folder / os.environ["NODE_RANK"]).mkdir()
    os.chdir(disk)
    launching._SECONDS_TO_APPEAR = 0
    main([*command, "--trainer.num_nodes=2", "--trainer.devices=1", "--trainer.accelerator=cpu"])


@pytest.mark.slow
def test_nodes_that_do_not_share_the_run_folder_are_refused_before_they_train(runs_of, tmp_path):
    command = runs_of("pretraining").command("run", overlay("fsdp"))
    outcome = launch(partial(fit_on_own_disk, tmp_path, command), 2, env={"NODE_RANK": "{rank}", "LOCAL_RANK": "0"})
    assert outcome.codes[0] == 1
    assert "on a disk that all nodes share" in outcome.output, outcome.output
    assert not list(tmp_path.glob("*/run/*"))


def test_a_task_of_an_array_requeues_only_itself(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    names = {"PATH": str(tmp_path), "SLURM_JOB_ID": "42", "SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "7"}
    for name, value in names.items():
        monkeypatch.setenv(name, value)
    requeue_if_asked(signal.SIGUSR1)
    assert (tmp_path / "asked").read_text() == "requeue 42_7\n"


def test_counters_of_a_run_that_was_not_fused_join_their_weights():
    """The meta device stands in for a GPU."""
    weight = torch.nn.Parameter(torch.empty(2, device="meta"))
    optimizer = torch.optim.AdamW([weight])
    optimizer.state[weight]["step"] = torch.tensor(3.0)
    place_counters(optimizer)
    assert optimizer.state[weight]["step"].is_cpu
    optimizer.param_groups[0]["fused"] = True
    place_counters(optimizer)
    assert optimizer.state[weight]["step"].is_meta
