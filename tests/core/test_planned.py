"""What every DataModule does, seen from a user's own LightningModule on a bare Trainer."""

import gc
import os
import re
import shutil
import threading

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_llm import PretrainDataModule, TaskDataModule, TaskModule, UserError
from lightning_llm.data.sizes import parse_size
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import LLAMA, documents, ids_of, sequences_of, trainer, write_jsonl

TEXTS = documents(40)


class Recorder(L.LightningModule):
    """Notes each batch with its epoch, its step and a random number."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, self.global_step, sequences_of(batch), torch.rand(()).item()))
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        self.validated += sequences_of(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "in" / "corpus.jsonl", TEXTS + TEXTS[::4])


def data(corpus, **settings):
    defaults = {"tokenizer": "bytes", "max_length": 64, "batch_tokens": 128, "batches_per_step": 2, "window_size": 900}
    return PretrainDataModule(corpus, **defaults | settings)


def fit(folder, datamodule, checkpoint=None, **settings):
    module, run = Recorder(), trainer(folder, **settings)
    run.fit(module, datamodule, ckpt_path=checkpoint)
    return module, run


@pytest.fixture
def checkpoint(tmp_path, corpus):
    _, run = fit(tmp_path, data(corpus), max_steps=1)
    run.save_checkpoint(tmp_path / "one.ckpt")
    return tmp_path / "one.ckpt"


@pytest.mark.parametrize(("limit", "workers"), [({"max_epochs": 2}, 0), ({"max_steps": 8}, 1)])
def test_a_resume_from_any_step_sees_exactly_the_rest(tmp_path, corpus, limit, workers):
    every_step = ModelCheckpoint(tmp_path / "all", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole, run = fit(tmp_path, data(corpus, val_size=3), callbacks=[every_step], **limit)
    assert whole.seen[-1][0] == 1
    for step in range(1, run.global_step + 1):
        again = data(corpus, val_size=3, num_workers=workers, batches_per_step=None)
        rest, _ = fit(tmp_path, again, tmp_path / "all" / f"step={step}.ckpt", **limit)
        assert rest.seen == whole.seen[2 * step :]


def test_a_checkpoint_from_inside_a_step_redoes_that_step(tmp_path, corpus):
    class SaveInside(L.Callback):
        def on_train_batch_end(self, run, module, outputs, batch, batch_idx):
            if batch_idx == 2:
                run.save_checkpoint(tmp_path / "inside.ckpt")

    whole, _ = fit(tmp_path, data(corpus), max_steps=4, callbacks=[SaveInside()])
    rest, _ = fit(tmp_path, data(corpus), tmp_path / "inside.ckpt", max_steps=4)
    assert rest.seen == whole.seen[2:]


def test_a_trainer_whose_limit_is_raised_goes_on_and_a_new_one_starts_again(tmp_path, corpus):
    whole, _ = fit(tmp_path, data(corpus), max_steps=12)
    shared = data(corpus)
    module, run = fit(tmp_path, shared, max_steps=3)
    run.fit_loop.epoch_loop.max_steps = 12
    run.fit(module, shared)
    assert module.seen == whole.seen == fit(tmp_path, shared, max_steps=12)[0].seen


def test_a_resume_opens_no_finished_window(tmp_path, corpus):
    settings = {"val_size": 2, "shuffle": False, "window_size": 500}
    _, run = fit(tmp_path, data(corpus, **settings, cache_dir=tmp_path / "first"), max_epochs=1, max_steps=3)
    run.save_checkpoint(tmp_path / "late.ckpt")
    rest, _ = fit(tmp_path, data(corpus, **settings, cache_dir=tmp_path / "new"), tmp_path / "late.ckpt", max_epochs=1)
    prepared = b"".join(path.read_bytes() for path in (tmp_path / "new").rglob("*.arrow"))
    assert rest.seen
    assert TEXTS[39].encode("utf-16-le")[:10] in prepared
    assert TEXTS[1].encode("utf-16-le")[:10] not in prepared


def test_held_out_records_and_their_copies_never_train(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", TEXTS * 3)
    whole_records = {"max_length": 4096, "batch_tokens": 4096, "dedup": False}
    module, _ = fit(tmp_path, data(corpus, val_size=6, **whole_records), max_epochs=1)
    trained = [ids for _, _, batch, _ in module.seen for ids in batch]
    assert len(module.validated) == len({tuple(ids) for ids in module.validated}) == 6
    assert {tuple(ids) for ids in trained} == {tuple(ids_of(t)) for t in TEXTS if ids_of(t) not in module.validated}


def test_the_report_accounts_for_every_line(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [*TEXTS, "", {"text": None}, *TEXTS[:4]])
    corpus.write_text(corpus.read_text() + '{"text": "cut')
    report = data(corpus, val_size=3, max_bad_fraction=0.2).report()
    assert (report["records_read"], report["records_kept"]) == (47, 37)
    assert report["dropped"] == {"duplicate": 4, "held out": 3, "empty": 1, "null text": 1, "broken JSON": 1}
    assert report["examples"]["broken JSON"][0].startswith(f"{corpus}:47: ")
    assert sum(report["lengths"].values()) == 37


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", 1),
        ("shuffle", False),
        ("dedup", False),
        ("max_length", 32),
        ("batch_tokens", 64),
        ("batches_per_step", 3),
        ("stride", 8),
        ("isolate_documents", False),
        ("val_size", 2),
        ("window_size", 1000),
    ],
)
def test_a_setting_that_alters_the_plan_is_refused_by_name(tmp_path, corpus, checkpoint, name, value):
    with pytest.raises(UserError, match=f"checkpoint: {name} was .* and is now {value}\\."):
        fit(tmp_path, data(corpus, **{name: value}), checkpoint, max_steps=2)


def test_other_data_or_another_tokenizer_is_refused_by_name(tmp_path, corpus, checkpoint):
    grown = load_tokenizer("bytes")
    grown.add_tokens(["cat"])
    with pytest.raises(UserError, match="tokenizer has changed"):
        fit(tmp_path, data(corpus, tokenizer=grown), checkpoint, max_steps=2)
    corpus.write_text(corpus.read_text().replace("cat", "dog"))
    with pytest.raises(UserError, match="changed after"):
        fit(tmp_path, data(corpus), checkpoint, max_steps=2)
    write_jsonl(corpus, TEXTS)
    with pytest.raises(UserError, match="train has changed"):
        fit(tmp_path, data(corpus), checkpoint, max_steps=2)


def test_files_may_move_between_a_checkpoint_and_its_resume(tmp_path, corpus, checkpoint):
    whole, _ = fit(tmp_path, data(corpus), max_steps=6)
    moved = shutil.move(corpus.parent, tmp_path / "elsewhere")
    os.utime(tmp_path / "elsewhere" / corpus.name)
    assert fit(tmp_path, data(moved), checkpoint, max_steps=6)[0].seen == whole.seen[2:]


def test_a_checkpoint_without_a_cursor_or_from_the_future_is_refused(tmp_path, corpus, checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    content["PretrainDataModule"]["version"] = 99
    torch.save(content, checkpoint)
    with pytest.raises(UserError, match="format version 99"):
        fit(tmp_path, data(corpus), checkpoint, max_steps=2)
    del content["PretrainDataModule"]
    torch.save(content, checkpoint)
    with pytest.raises(UserError, match="would repeat data"):
        fit(tmp_path, data(corpus), checkpoint, max_steps=2)


def test_the_step_size_sets_the_accumulation_or_follows_it(tmp_path, corpus):
    by_trainer, _ = fit(tmp_path, data(corpus, batches_per_step=None), max_steps=3, accumulate_grad_batches=2)
    assert by_trainer.seen == fit(tmp_path, data(corpus), max_steps=3)[0].seen
    with pytest.raises(UserError, match=r"batches_per_step is 2.*accumulate_grad_batches is 3"):
        fit(tmp_path, data(corpus), max_steps=1, accumulate_grad_batches=3)


def test_a_loader_with_no_trainer_moves_on_an_epoch_each_pass(tmp_path, corpus):
    whole, _ = fit(tmp_path, data(corpus), max_epochs=2)
    loader = data(corpus).train_dataloader()
    assert [sequences_of(batch) for _ in range(2) for batch in loader] == [batch for _, _, batch, _ in whole.seen]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"val_size": 40}, "only 40 distinct records"),
        ({"val_size": 1, "val": "x"}, "Both val and val_size"),
        ({"val": "missing.jsonl"}, "missing.jsonl' does not exist"),
        ({"tokenizer": None}, "no tokenizer"),
        ({"batch_tokens": 0}, "batch_tokens is 0"),
        ({"batches_per_step": 0}, "batches_per_step is 0"),
    ],
)
def test_bad_settings_stop_the_run_before_its_first_step(tmp_path, corpus, settings, message):
    module = Recorder()
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, max_steps=1).fit(module, data(corpus, **settings))
    assert module.seen == []


class Lengths(TaskDataModule):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def encode(self, record):
        if record["text"] != "skip":
            return {"input_ids": self.tokenizer.encode(record["text"]), "size": len(record["text"]) * self.scale}
        return None


class Regression(TaskModule):
    def compute_loss(self, batch):
        return {"loss": (self.model.lm_head.weight[0, 0] - batch["size"]).square().sum() / 2}


def test_a_new_task_needs_only_encode_and_a_loss(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["a", "bb", "skip", "c" * 6, "d" * 99, {"other": 1}])
    settings = {"train": corpus, "tokenizer": "bytes", "max_length": 6, "batch_tokens": 6, "max_bad_fraction": 0.2}
    assert Lengths(**settings).report()["dropped"] == {"left out by the task": 1, "too long": 1, "missing field": 1}
    for scale in (1.0, 2.0):
        module = Regression(model_config=LLAMA, optimizer="SGD", learning_rate=1)
        trainer(tmp_path, max_epochs=1).fit(module, Lengths(scale, batches_per_step=5, **settings))
        assert module.model.lm_head.weight[0, 0].item() == pytest.approx(3 * scale)


@pytest.mark.parametrize("limit", [5, 6])
def test_limit_train_batches_gives_whole_steps_of_each_epochs_own_order(tmp_path, corpus, limit):
    whole, _ = fit(tmp_path / "whole", data(corpus, dedup=False), max_epochs=3)
    cut, run = fit(tmp_path / "cut", data(corpus, dedup=False), max_epochs=3, limit_train_batches=limit)
    firsts = [[batch for epoch, _, batch, _ in whole.seen if epoch == number][:6] for number in range(3)]
    assert [(epoch, batch) for epoch, _, batch, _ in cut.seen] == [(n, b) for n in range(3) for b in firsts[n]]
    assert run.global_step == 9


def test_a_run_with_limit_train_batches_resumes_exactly_and_only_with_that_limit(tmp_path, corpus):
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken, _ = fit(tmp_path, data(corpus), max_epochs=3, limit_train_batches=4, callbacks=[saver])
    for step in range(1, 7):
        checkpoint = tmp_path / "saved" / f"step={step}.ckpt"
        resumed, _ = fit(tmp_path, data(corpus), checkpoint, max_epochs=3, limit_train_batches=4)
        assert resumed.seen == unbroken.seen[2 * step :]
    with pytest.raises(UserError, match="limit_train_batches, in steps, was 2 and is now None"):
        fit(tmp_path, data(corpus), checkpoint, max_epochs=4)


def test_overfit_batches_trains_on_the_same_batches_in_every_epoch(tmp_path, corpus):
    module, _ = fit(tmp_path, data(corpus), max_epochs=3, overfit_batches=2)
    batches = [batch for _, _, batch, _ in module.seen]
    assert batches == batches[:2] * 3


def test_a_task_that_cannot_be_pickled_trains_without_prefetching(tmp_path, corpus, monkeypatch, capsys):
    class Guarded(TaskDataModule):
        def encode(self, record):
            return {"input_ids": ids_of(record["text"])}

    monkeypatch.setattr("lightning_llm.data.corpus._WORTH_A_PROCESS", 0)
    datamodule = Guarded(corpus, tokenizer="bytes", window_size=900, dedup=True)
    datamodule._guard = threading.Lock()
    module, _ = fit(tmp_path, datamodule, max_epochs=1)
    assert sorted(ids for _, _, batch, _ in module.seen for ids in batch) == sorted(map(ids_of, TEXTS))
    assert capsys.readouterr().err.count("cannot be copied") == 1


def test_the_cache_must_have_room_for_validation_data_too_before_the_first_step(tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", documents(3000, longest=80))
    val = write_jsonl(tmp_path / "val.jsonl", documents(400, 1, longest=80))

    def size_needed(limit, **settings):
        with pytest.raises(UserError, match="Raise cache_limit") as refusal:
            fit(tmp_path, data(train, window_size="80kB", cache_limit=limit, **settings), max_steps=1)
        return parse_size("", re.search(r"but (.*) is needed", str(refusal.value))[1])

    alone = size_needed("250kB")
    gc.collect()
    # A token takes two bytes.
    assert size_needed(alone, val=val) > alone + 2 * sum(len(ids_of(text)) for text in documents(400, 1, longest=80))


@pytest.mark.parametrize(("window_size", "line"), [(900, "train, so far: "), (10**6, "train: 40 records")])
def test_the_counts_of_a_first_window_are_not_passed_off_as_those_of_all(tmp_path, corpus, capsys, window_size, line):
    fit(tmp_path, data(corpus, window_size=window_size), max_steps=1)
    assert line in capsys.readouterr().err
