import errno
import json
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_llm import EmptyCudaCache, PretrainDataModule, PretrainModule, RunFolder, StepProgressBar, UserError
from lightning_llm.runtime.callbacks.journal import read_metrics
from tests.harness.promises import metrics, report
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, exported, trainer, write_jsonl


@pytest.fixture
def fit(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(30))

    def run(
        max_steps, name="run", *, checkpoint=None, val_size=4, callbacks=(), every=(2, 3), settings=None, **options
    ):
        torch.manual_seed(0)
        options = {"model_config": LLAMA, "optimizer": SGD, "learning_rate": 0.1, "sample_prompts": ["the"]} | options
        data = PretrainDataModule(corpus, max_length=32, batch_tokens=64, batches_per_step=2, val_size=val_size)
        cadence = dict(zip(("save_every", "validate_every", "keep_checkpoints"), every, strict=False))
        ours = trainer(
            tmp_path / name, max_steps=max_steps, callbacks=[RunFolder(**cadence), *callbacks], **settings or {}
        )
        ours.fit(PretrainModule(sample_max_new_tokens=4, **options), data, ckpt_path=checkpoint)
        return ours

    return run


def sample_steps(run):
    return [json.loads(line)["step"] for line in (run / "samples.jsonl").read_bytes().splitlines()]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").glob("*.ckpt"))


def validated(run):
    return [row["step"] for row in metrics(run) if "val/loss" in row]


def test_a_run_saves_and_validates_on_its_steps_and_once_more_at_the_end(tmp_path, fit):
    fit(11)
    run = tmp_path / "run"
    assert {path.name for path in run.iterdir()} == {
        "best",
        "checkpoints",
        "data_report.json",
        "data_state",
        "metrics.csv",
        "model",
        "samples.jsonl",
    }
    assert [row["step"] for row in metrics(run)] == list(range(1, 12))
    assert validated(run) == sample_steps(run) == [3, 6, 9, 11]
    assert checkpoints(run) == ["step-10.ckpt", "step-11.ckpt"]
    assert {"train/learning_rate", "train/grad_norm", "train/tokens_per_second"} < read_metrics(run / "metrics.csv")[
        0
    ].keys()
    assert report(run)["dropped"] == {"held out": 4}
    assert report(run)["val"]["records_kept"] == 4


def test_by_default_it_validates_at_each_epochs_end(tmp_path, fit):
    fit(-1, every=(100, None), settings={"max_epochs": 2})
    rows = metrics(tmp_path / "run")
    assert validated(tmp_path / "run") == [len(rows) / 2, len(rows)]
    assert checkpoints(tmp_path / "run") == [f"step-{len(rows)}.ckpt"]


def test_without_validation_data_it_still_saves_and_samples(tmp_path, fit):
    fit(5, val_size=None, every=(2, None))
    assert sample_steps(tmp_path / "run") == [2, 4, 5]
    assert checkpoints(tmp_path / "run") == ["step-4.ckpt", "step-5.ckpt"]
    assert not (tmp_path / "run" / "best").exists()


def test_an_early_stop_is_saved_and_exported(tmp_path, fit):
    stopped = fit(50, callbacks=[EarlyStopping("val/loss", min_delta=99, patience=1)], every=(100, 3))
    assert checkpoints(tmp_path / "run") == ["step-6.ckpt"]
    check_same_weights(exported(tmp_path / "run" / "model"), stopped.lightning_module.model.state_dict(), 0)


def test_best_survives_a_restart_that_does_worse(tmp_path, fit):
    fit(6)
    run = tmp_path / "run"
    good = exported(run / "model")
    # As if killed between the two renames that replace the folder.
    (run / "best").rename(run / ".best.replaced")
    fit(9, learning_rate=5)
    assert metrics(run)[-1]["train/learning_rate"] == 5
    assert metrics(run)[-1]["val/loss"] > metrics(run)[5]["val/loss"]
    assert json.loads((run / "best" / "best.json").read_text())["step"] == 6
    check_same_weights(exported(run / "best"), good, 0)


def test_a_cut_checkpoint_and_cut_logs_fall_back_to_the_one_before(tmp_path, fit, capsys):
    fit(8, "unbroken")
    fit(6)
    run = tmp_path / "run"
    for name in ("checkpoints/step-6.ckpt", "metrics.csv", "samples.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-30])
    fit(8)
    assert "step-6.ckpt is cut short" in capsys.readouterr().err
    assert metrics(run) == metrics(tmp_path / "unbroken")
    assert (run / "samples.jsonl").read_bytes() == (tmp_path / "unbroken" / "samples.jsonl").read_bytes()


def test_an_explicit_checkpoint_wins_and_the_later_ones_are_set_aside(tmp_path, fit):
    fit(8, every=(2, 3, None))
    run = tmp_path / "run"
    fit(3, checkpoint=run / "checkpoints" / "step-2.ckpt")
    assert checkpoints(run) == ["step-2.ckpt", "step-3.ckpt"]
    assert len(list((run / "checkpoints" / "superseded").iterdir())) == 3
    assert [row["step"] for row in metrics(run)] == [1, 2, 3]


def test_new_optimiser_settings_are_applied(fit):
    fit(2)
    group = fit(3, weight_decay=0.5, optimizer=SGD | {"init_args": {"momentum": 0.5}}).optimizers[0].param_groups[0]
    assert (group["weight_decay"], group["momentum"]) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": None}, "optimizer was SGD and is now AdamW"),
        ({"model_config": LLAMA | {"hidden_size": 32}}, "model_config has changed"),
        ({"val_size": 5}, "val_size was 4 and is now 5"),
    ],
)
def test_a_refused_resume_leaves_the_run_as_it_was(tmp_path, fit, change, message):
    fit(2)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=message):
        fit(4, **change)
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()} == before


def test_lightnings_loggers_get_each_step_once_across_a_resume(tmp_path, fit):
    steps = []
    for max_steps in (4, 7):
        logger = CSVLogger(tmp_path / "logs")
        fit(max_steps, every=(2, None), settings={"logger": logger, "log_every_n_steps": 1, "val_check_interval": 4})
        steps += [
            int(row["step"]) for row in read_metrics(tmp_path / logger.log_dir / "metrics.csv") if row["train/loss"]
        ]
    assert steps == list(range(7))


def test_progress_comes_as_plain_lines_where_there_is_no_terminal(fit, capsys):
    fit(3, callbacks=[StepProgressBar()], settings={"enable_progress_bar": True})
    output = capsys.readouterr().err
    assert all(part in output for part in ("100%  step 3/3  loss ", "tokens/s", " elapsed", "step 3  val/loss"))
    assert "\x1b" not in output


@pytest.mark.parametrize(("reserved", "emptied"), [(79, 0), (81, 1)])
def test_the_cuda_cache_is_emptied_only_above_the_threshold(monkeypatch, reserved, emptied):
    calls = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: reserved)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(1))
    on_gpu = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("cuda")))
    EmptyCudaCache(threshold=0.8).on_train_batch_end(on_gpu, None, None, None, 0)
    assert len(calls) == emptied


@pytest.mark.cuda
def test_memory_that_a_batch_left_in_the_cuda_cache_is_given_back(fit):
    reserved = []
    waste = LambdaCallback(on_train_batch_start=lambda *_: torch.empty(2**28, device="cuda"))
    watch = LambdaCallback(on_train_batch_end=lambda *_: reserved.append(torch.cuda.memory_reserved()))
    fit(1, callbacks=[waste, EmptyCudaCache(threshold=0), watch], settings={"accelerator": "cuda", "devices": 1})
    assert max(reserved) < 2**30


def test_a_schedule_runs_over_the_steps_that_limit_train_batches_leaves(tmp_path, fit):
    fit(-1, schedule="linear", settings={"max_epochs": 2, "limit_train_batches": 4})
    assert [row["train/learning_rate"] for row in metrics(tmp_path / "run")] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_a_resume_clears_what_a_kill_left_of_the_datas_state(tmp_path, fit):
    fit(2)
    (state := tmp_path / "run" / "data_state" / "0123").mkdir(parents=True)
    (whole := state / "0-0-ab-1.hashes").write_bytes(bytes(12))
    (state / ".1-1-cd-2.hashes.1c66463cec02.partial").write_bytes(b"half")
    fit(3)
    assert list(state.iterdir()) == [whole]


def test_exports_draw_no_bars_of_their_own(fit, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    fit(1)
    assert "Writing model shards" not in capsys.readouterr().err


def test_a_finished_run_on_a_users_own_loader_says_so(tmp_path, capsys):
    loader = torch.utils.data.DataLoader([{"input_ids": ids, "labels": ids} for ids in torch.arange(8).view(2, 4)])
    for _ in range(2):
        trainer(tmp_path, max_epochs=1, callbacks=[RunFolder()]).fit(PretrainModule(model_config=LLAMA), loader)
    assert "has already finished, after step 2" in capsys.readouterr().err


def test_a_full_disk_at_a_save_is_one_message_and_keeps_the_last_checkpoint(tmp_path, fit, monkeypatch):
    def half_a_save(_, path, **__):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    fit(2)
    monkeypatch.setattr("lightning.Trainer.save_checkpoint", half_a_save)
    with pytest.raises(UserError, match=r"step-4\.ckpt cannot be written: No space left"):
        fit(4)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2.ckpt"]


def test_best_is_not_judged_against_a_loss_on_other_validation_data(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(30))
    for max_steps, val in ((4, corpus), (5, write_jsonl(tmp_path / "hard.jsonl", ["QZXJ#KVW"]))):
        module = PretrainModule(model_config=LLAMA, optimizer=SGD, learning_rate=0.1)
        data = PretrainDataModule(corpus, val=val, max_length=32, batch_tokens=64)
        trainer(tmp_path / "run", max_steps=max_steps, callbacks=[RunFolder()]).fit(module, data)
    easy, hard = (row["val/loss"] for row in metrics(tmp_path / "run")[-2:])
    assert hard > easy
    assert json.loads((tmp_path / "run" / "best" / "best.json").read_text())["step"] == 5
