"""A run in which memory runs out, and one with a trial before step 1, each against a run with neither."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import lightning_llm
from lightning_llm import PretrainModule, SFTDataModule, UserError
from lightning_llm.core.module import base
from lightning_llm.core.module.splitting import halves
from lightning_llm.modeling.generation.completions import Sampler
from lightning_llm.runtime.checkpoints import Checkpoints
from tests.audio.clips import TINY
from tests.harness.faults import RunOutOfMemory
from tests.harness.launch import launch, succeed, write_config
from tests.harness.promises import metrics
from tests.harness.tasks import BERT, TWO_LAYERS, overlay, task_config
from tests.harness.tiny import check_same_weights, exported, trainer, write_jsonl
from tests.tasks.chats import BYTES, PLAIN_SGD, Logged, conversations, new_model, saved_model

# The most tokens that fit: one record does, and a whole micro-batch does not.
ROOM = {"pretraining": 32, "sft with lora": 128, "dpo": 90, "grpo": 30, "masked": 32, "speech": 340}
ROOM |= {"kto": 90, "reward with lora": 90, "classification": 64}
TRIAL = "--trainer.callbacks+=tests.harness.faults.TryOnCpu"


def config_of(task, folder, **settings):
    """Without dropout, which draws anew in a part."""
    plain = {
        "sft with lora": lambda: {"model": saved_model(folder / "plain", TWO_LAYERS), "gradient_checkpointing": True},
        "masked": lambda: {"model_config": BERT | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}},
        "reward with lora": lambda: {"lora": None},
        "classification": lambda: {"model_config": TWO_LAYERS},
        "speech": lambda: {"model_config": TINY | {"dropout": 0.0}},
    }
    return task_config(task, folder, **plain.get(task, dict)() | settings)


def fit(config, folder, *callbacks, steps=2, **settings):
    """The module, and what each step logged that does not describe the machine."""
    torch.manual_seed(0)
    module, data = (
        getattr(lightning_llm, config[name]["class_path"].rpartition(".")[2])(**config[name]["init_args"])
        for name in ("model", "data")
    )
    every = [logged := Logged(), *callbacks]
    trainer(folder, max_steps=steps, callbacks=every, enable_checkpointing=False, **settings).fit(module, data)
    measured = ("train/tokens_per_second", "train/peak_memory_gb")
    return module, [{name: value for name, value in row.items() if name not in measured} for row in logged.rows]


@pytest.mark.parametrize("task", ROOM)
def test_a_fault_in_either_pass_leaves_the_weights_and_the_metrics_of_a_run_without(task, tmp_path, capsys):
    config, steps = config_of(task, tmp_path), 4 if task == "grpo" else 2
    unbroken, expected = fit(config, tmp_path, steps=steps, gradient_clip_val=0.5)
    for where in ("forward", "backward"):
        fault = RunOutOfMemory(where, ROOM[task])
        module, rows = fit(config, tmp_path, fault, steps=steps, gradient_clip_val=0.5)
        assert 0 < rows[-1]["train/split_batches"] <= fault.faults
        check_same_weights(module.state_dict(), unbroken.state_dict())
        for row, same in zip(rows, expected, strict=True):
            row.pop("train/split_batches", None)
            assert row == pytest.approx(same, rel=1e-4, abs=1e-5, nan_ok=True)
        assert "".join(capsys.readouterr()).count("was done again in parts") == 1


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_single_sequence_gets_one_more_try_with_the_same_dropout(where, tmp_path):
    config = task_config("sft with lora", tmp_path)
    config["data"]["init_args"] |= {"max_length": 48, "batch_tokens": 48}
    module, _ = fit(config, tmp_path, RunOutOfMemory(where, 20, 2, once=True))
    check_same_weights(module.state_dict(), fit(config, tmp_path)[0].state_dict())
    with pytest.raises(UserError, match=r"after step 1, in a micro-batch that cannot be split.*gradient_checkpointing"):
        fit(config, tmp_path, RunOutOfMemory(where, 20, 2))


def test_parts_get_the_loss_scale_of_float16(tmp_path):
    def run(*faults):
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        return fit(config_of("pretraining", tmp_path), tmp_path, *faults, plugins=[scaled])[0].state_dict()

    check_same_weights(run(RunOutOfMemory("backward", ROOM["pretraining"])), run(), 1e-3)


def test_the_padded_batches_of_ones_own_loader_are_split_by_rows(tmp_path):
    def run(*faults):
        module = PretrainModule(new_model(TWO_LAYERS), tokenizer=BYTES, **PLAIN_SGD)
        ids = torch.randint(256, (10, 16), generator=torch.Generator().manual_seed(0))
        rows = [{"input_ids": row, "attention_mask": torch.arange(16) < 6 + n} for n, row in enumerate(ids)]
        fitter = trainer(tmp_path, max_epochs=1, callbacks=list(faults), enable_checkpointing=False)
        fitter.fit(module, DataLoader(rows, 5))
        return module.state_dict()

    check_same_weights(run(fault := RunOutOfMemory("backward", 16)), run())
    assert fault.faults > 2


def test_sequences_that_a_collate_may_have_paired_are_not_parted(tmp_path):
    class Twice(SFTDataModule):
        def collate(self, records):
            return super().collate(records * 2)

    path = write_jsonl(tmp_path / "chats.jsonl", conversations(4))
    plain, doubled = (next(iter(kind(path, tokenizer="bytes").train_dataloader())) for kind in (SFTDataModule, Twice))
    assert (len(halves(plain)), halves(doubled)) == (2, [])


def test_grpo_samples_the_same_completions_with_a_smaller_cache(tmp_path, monkeypatch):
    config = config_of("grpo", tmp_path)
    unbroken, complete, sizes = fit(config, tmp_path)[0], Sampler._complete, []

    def limited(sampler, groups, room):
        sizes.append(room.rows)
        if room.rows > 6:
            raise torch.OutOfMemoryError
        complete(sampler, groups, room)

    monkeypatch.setattr(Sampler, "_complete", limited)
    check_same_weights(fit(config, tmp_path)[0].state_dict(), unbroken.state_dict())
    assert sizes[0] > 6 >= sizes[-1]


@pytest.mark.parametrize("task", [*ROOM, "images"])
def test_the_trial_is_as_large_as_any_micro_batch_and_leaves_no_trace(task, tmp_path, monkeypatch):
    class Sizes(Callback):
        def on_train_start(self, trainer, module):
            self.seen, compute_loss = {True: [], False: []}, module.compute_loss

            def watched(batch):
                size = batch["mel" if task == "speech" else "input_ids"].numel() - sum(batch.get("shared", ()))
                self.seen[batch["batch_info"].is_trial].append(size)
                return compute_loss(batch)

            module.compute_loss = watched

    config = task_config(task, tmp_path)
    plain, expected = fit(config, tmp_path, limit_val_batches=0)
    monkeypatch.setattr(base, "is_worth_trying", lambda trainer: True)
    module, rows = fit(config, tmp_path, sizes := Sizes(), limit_val_batches=0)
    check_same_weights(module.state_dict(), plain.state_dict(), 0)
    assert str(rows) == str(expected)
    assert len(sizes.seen[True]) == 2
    # Clips and images are only repeated, so a mix of others may fill the budget a little better.
    assert min(sizes.seen[True]) >= max(sizes.seen[False]) * (0.7 if task in ("speech", "images") else 1)


def test_a_run_whose_longest_record_cannot_fit_stops_before_step_1(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "is_worth_trying", lambda trainer: True)
    records = [
        *conversations(40),
        {"messages": [{"role": role, "content": "a" * 150} for role in ("user", "assistant")]},
    ]
    config = config_of("sft with lora", tmp_path)
    config["data"]["init_args"] |= {"max_length": 400, "batch_tokens": 400, "shuffle": False, "val_size": None}
    write_jsonl(tmp_path / "train.jsonl", records)
    with pytest.raises(UserError, match="To make it fit, lower batch_tokens and max_length"):
        fit(config, tmp_path, RunOutOfMemory("backward", 250), steps=1)
    # No record comes near max_length, so the trial does not either.
    fit(config, tmp_path, RunOutOfMemory("backward", 350), steps=1)


OTHER_STAGES = [pytest.param(f"deepspeed_zero{n}", "backward", marks=pytest.mark.acceptance) for n in (1, 3)]


def with_fault(where, first_step=1):
    settings = {"where": where, "tokens": ROOM["pretraining"], "first_step": first_step}
    return f"--trainer.callbacks+={ {'class_path': 'tests.harness.faults.RunOutOfMemory', 'init_args': settings} }"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    config = write_config(folder / "config.yaml", config_of("pretraining", folder, sample_prompts=None))
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={folder / 'run'}"])
    return ["fit", f"--config={config}"], folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_fault_on_one_of_two_ranks_leaves_the_weights_of_a_run_without(where, unbroken, tmp_path):
    command, theirs = unbroken
    succeed([*command, f"--trainer.default_root_dir={tmp_path}", with_fault(where), TRIAL], 2)
    check_same_weights(exported(tmp_path / "model"), exported(theirs / "model"))
    assert metrics(tmp_path)[-1]["train/split_batches"] >= 4
    assert metrics(tmp_path)[-1]["val/loss"] == pytest.approx(metrics(theirs)[-1]["val/loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "where"), [("fsdp", "backward"), ("deepspeed_zero2", "forward"), *OTHER_STAGES])
def test_a_sharded_run_stops_with_the_setting_to_change_and_then_resumes(strategy, where, unbroken, tmp_path):
    command, theirs = unbroken
    command = [*command, overlay(strategy), f"--trainer.default_root_dir={tmp_path}"]
    stopped = launch([*command, with_fault(where, first_step=4), TRIAL], 2)
    assert "out of memory after step 3" in stopped.output, stopped.output
    assert "To resume from it, set gradient_checkpointing to true" in stopped.output
    assert max(Checkpoints(tmp_path).by_step()) == 2
    succeed([*command, "--model.gradient_checkpointing=true"], 2)
    check_same_weights(exported(tmp_path / "model"), exported(theirs / "model"))
