"""`max_tokens`, against the tokens that a callback counts in the batches themselves."""

import json
from itertools import accumulate

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder, UserError
from lightning_llm.cli import main
from lightning_llm.data.sizes import parse_count
from tests.harness.launch import write_config
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, exported, trainer, write_jsonl

DATA = {"max_length": 32, "batch_tokens": 64, "batches_per_step": 2}


class Counter(L.Callback):
    def __init__(self):
        self.tokens = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.tokens[trainer.global_step] = self.tokens.get(trainer.global_step, 0) + batch["input_ids"].numel()


def fit(folder, max_tokens, schedule="linear", **settings):
    """Gives the tokens of each step that this call takes. An epoch has about 600."""
    L.seed_everything(0, verbose=False)
    if not (path := folder.parent / "a.jsonl").exists():
        write_jsonl(path, documents(20))
    module = PretrainModule(model_config=LLAMA, max_tokens=max_tokens, schedule=schedule, optimizer=SGD)
    fitting = trainer(folder, callbacks=[RunFolder(), counter := Counter()], **{"max_epochs": -1} | settings)
    fitting.fit(module, datamodule=PretrainDataModule(path, **DATA))
    assert fitting.max_steps == settings.get("max_steps", -1)
    return list(counter.tokens.values())


def test_the_run_ends_with_the_step_that_reaches_the_budget_and_the_rate_follows_the_tokens(tmp_path):
    totals = list(accumulate(fit(tmp_path / "run", "1.5K")))
    assert totals[-2] < 1500 <= totals[-1]
    rows = metrics(tmp_path / "run")
    assert [row["train/tokens"] for row in rows] == totals
    rates = [3e-4 * (1 - before / 1500) for before in [0, *totals[:-1]]]
    assert [row["train/learning_rate"] for row in rows] == pytest.approx(rates, rel=1e-5)


def test_the_count_outlasts_a_resume_and_a_finished_run_trains_on_only_with_a_larger_budget(tmp_path, capsys):
    unbroken = fit(tmp_path / "unbroken", 900)
    assert fit(tmp_path / "run", 900, max_steps=3) + fit(tmp_path / "run", 900) == unbroken
    check_same_weights(exported(tmp_path / "run/model"), exported(tmp_path / "unbroken/model"))
    assert fit(tmp_path / "run", 900) == []
    assert "Raise model.max_tokens" in capsys.readouterr().err
    more = fit(tmp_path / "run", 1300)
    assert sum(unbroken + more[:-1]) < 1300 <= sum(unbroken + more)


def test_a_checkpoint_without_a_count_is_judged_by_its_steps(tmp_path):
    fit(tmp_path / "run", None, "constant", max_steps=2)
    checkpoint = torch.load(path := tmp_path / "run/checkpoints/step-2.ckpt")
    del checkpoint["lightning_llm"]["tokens"]
    torch.save(checkpoint, path)
    first, *_ = fit(tmp_path / "run", 500)
    assert metrics(tmp_path / "run")[2]["train/tokens"] == 3 * first


def test_padding_of_an_own_loader_does_not_count(tmp_path):
    ids, mask = torch.arange(10), (torch.arange(10) < 7).long()
    loader = DataLoader([{"input_ids": ids, "attention_mask": mask, "labels": ids}] * 6, batch_size=2)
    (fitting := trainer(tmp_path, max_epochs=-1)).fit(PretrainModule(model_config=LLAMA, max_tokens=57), loader)
    assert fitting.global_step == 5


def test_estimate_gives_the_steps_that_the_command_takes(tmp_path, capsys):
    data = {"train": str(write_jsonl(tmp_path / "a.jsonl", documents(200))), **DATA}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA}},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data},
        "trainer": {"default_root_dir": str(tmp_path / "run"), "accelerator": "cpu"},
    }
    arguments = [f"--config={write_config(tmp_path / 'config.yaml', config)}", "--model.max_tokens=1.2e3"]
    main(["estimate", *arguments, "--json"])
    estimated = json.loads(capsys.readouterr().out)
    main(["fit", *arguments])
    assert estimated["steps"] == len(metrics(tmp_path / "run")) == 10
    late = [
        {"path": data["train"], "weight": 1},
        {"path": "demo://sums", "text_field": "question", "weight": [["50%", 0], [1, 8]]},
    ]
    main(["estimate", arguments[0], "--model.max_tokens=1T", f"--data.train={json.dumps(late)}", "--json"])
    assert json.loads(capsys.readouterr().out)["tokens"] == pytest.approx(1e12)


def test_counts_are_read_as_people_write_them():
    written = {"10B": 10**10, "1.1 t": 11 * 10**11, "20m": 2 * 10**7, "2e9": 2 * 10**9, "1_000": 1000, 3e9: 3 * 10**9}
    assert {text: parse_count("max_tokens", text) for text in written} == written
    for wrong in ("10GB", "-5", 0, 0.5, "many"):
        with pytest.raises(UserError, match=r"max_tokens is .* such as 500K"):
            PretrainModule(model_config=LLAMA, max_tokens=wrong)
