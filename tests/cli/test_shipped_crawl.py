"""The recipe from raw text to a chat model: at its small size as it ships, and at its large one on a tiny stand-in."""

import json
import re
import shlex
import time
from pathlib import Path

import pytest

from lightning_llm.cli import main
from tests.data.cleaning.texts import made_up
from tests.harness.promises import metrics, report
from tests.harness.tiny import LLAMA, write_jsonl

RECIPE = Path("configs/recipes/crawl")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    main(["init", "."])


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("loopback_only")
def test_the_small_recipe_runs_offline_within_ten_minutes_and_its_model_answers_the_quiz(capsys):
    text = (RECIPE / "small_pretrain.yaml").read_text().replace("\\\n#", "")
    *training, evaluate = map(shlex.split, re.findall(r"^# +lightning-llm (.*)", text, re.MULTILINE))
    began = time.process_time()
    for command in training:
        main(command)
    capsys.readouterr()
    main([*evaluate, "--json"])
    base, chat = (scores[0]["metrics"]["acc"] for scores in json.loads(capsys.readouterr().out).values())
    seconds, rows = time.process_time() - began, metrics(Path("runs/crawl/pretrain"))
    losses = [row["val/loss"] for row in rows if "val/loss" in row]
    print(f"{seconds:.0f} s of one core; validation losses {losses}; quiz {base:.2f} before SFT, {chat:.2f} after")
    assert seconds < 600
    assert rows[-2]["train/tokens"] < 800_000 <= rows[-1]["train/tokens"]
    assert losses[-1] < losses[0] - 0.5
    with_facts = [row["train/tokens"] for row in rows if "train/facts/loss" in row]
    assert 600_000 < with_facts[0] < 630_000 < 795_000 < with_facts[-1]
    assert report(Path("runs/crawl/sft"))["dropped"]["overlaps quiz"] > 19
    assert chat >= 0.9


@pytest.mark.slow
def test_the_large_recipe_runs_on_a_tiny_model():
    for number, name in enumerate(("web", "code", "best")):
        write_jsonl(Path("corpus", name, "a.jsonl"), made_up(30, number, words=40))
    write_jsonl(Path("chats/a.jsonl"), [{"prompt": text, "completion": "Yes."} for text in made_up(30, words=40)])
    write_jsonl(Path("benchmarks/a.jsonl"), made_up(2, words=40))
    small = ["--trainer.devices=1", "--trainer.strategy=auto", "--trainer.precision=32", "--data.num_workers=0"]
    small += ["--data.val_size=3", "--data.max_length=256", "--data.batch_tokens=512", "--data.batches_per_step=2"]
    pretrain = [f"--config={RECIPE / 'h100_pretrain.yaml'}", *small, "--model.max_tokens=12K"]
    main(["tokenizer", *pretrain, "--vocab_size=400", "--output=runs/crawl_h100/tokenizer"])
    main(["fit", *pretrain, f"--model.model_config={json.dumps(LLAMA)}"])
    main(["fit", f"--config={RECIPE / 'h100_sft.yaml'}", *small, "--trainer.max_steps=2"])
    rows = metrics(Path("runs/crawl_h100/pretrain"))
    assert ["train/best/loss" in row for row in (rows[0], rows[-1])] == [False, True]
    assert report(Path("runs/crawl_h100/sft"))["dropped"]["overlaps benchmarks"] == 2
