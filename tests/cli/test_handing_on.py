"""The model card, the report's page, benchmarks and the chat."""

import io
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from lightning_llm import SFTModule
from lightning_llm.cli import main
from lightning_llm.errors import UserError
from tests.harness.launch import write_config
from tests.harness.promises import metrics, report
from tests.harness.tiny import write_jsonl
from tests.tasks.chats import BYTES, conversations, saved_model

SECRET = "s3cr3t-t0k3n"
HOSTILE = "<script>alert(1)</script>|*x*$a$"
QUESTIONS = [{"question": f"{n} + 1 =", "choices": [str(n), str(n + 1), "no"], "gold": 1} for n in range(7)]


def write_task(folder):
    task = {"task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {
        "dataset_kwargs": {
            "data_files": str(write_jsonl(folder / "sums.jsonl", QUESTIONS)),
            "cache_dir": str(folder / "hf"),
        }
    }
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "gold"}
    return write_config(folder / "sums.yaml", task | {"metric_list": [{"metric": "acc"}, {"metric": "brier_score"}]})


def fit(folder, name, train, *overrides):
    model = {"model": "org/tiny", "sample_prompts": [HOSTILE], "sample_max_new_tokens": 3, "learning_rate": 0.01}
    data = {"train": train, "val_size": 3, "max_length": 128, "batch_tokens": 256, "cache_dir": str(folder / "cache")}
    config = {
        "model": {"class_path": "lightning_llm.SFTModule", "init_args": model | {"model": str(folder / "base")}},
        "data": {"class_path": "lightning_llm.SFTDataModule", "init_args": data},
        "trainer": {"max_steps": 4, "default_root_dir": str(folder / name), "accelerator": "cpu"},
        "validate_every": 2,
    }
    main(["fit", f"--config={write_config(folder / 'config.yaml', config)}", *overrides])
    return folder / name


@pytest.fixture
def run(tmp_path, server):
    """Its data comes from a signed address, and has a name that is markup. Its base says that it came from the Hub."""
    saved_model(tmp_path / "base")
    (tmp_path / "base" / "lightning_llm.json").write_text(json.dumps({"card": {"base_model": "org/tiny"}}))
    records = write_jsonl(tmp_path / "chats.jsonl", [*conversations(120), {"messages": HOSTILE}])
    server.commit({"chats.jsonl": records.read_bytes()})
    (url,) = server.urls(f"?token={SECRET}")
    return fit(tmp_path, "run", {"path": url.replace("://", f"://me:{SECRET}@"), "name": HOSTILE})


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data + "\n"


def test_the_card_and_the_page_say_what_the_run_did_and_nothing_private(run, tmp_path, capsys):
    other = fit(tmp_path, "other", str(tmp_path / "chats.jsonl"), "--model.learning_rate=0.02", "--model.lora=true")
    main(["evaluate", str(run), str(other / "best"), "--tasks", str(write_task(tmp_path)), "--json"])
    scores = json.loads(capsys.readouterr().out)
    card = ModelCard.load(run / "model" / "README.md")
    assert (card.data.base_model, card.data.library_name, card.data.pipeline_tag) == (
        "org/tiny",
        "transformers",
        "text-generation",
    )
    results = {(each.dataset_name, each.metric_type): each.metric_value for each in card.data.eval_results}
    assert results["validation", "loss"] == pytest.approx(metrics(run)[-1]["val/loss"])
    assert results["sums", "brier_score"] == scores[str(run)][0]["metrics"]["brier_score"]
    assert f"| {report(run)['records_kept']} |" in card.text
    assert "| model.learning_rate | 0.01 |" in card.text
    assert "<script>" not in card.content
    assert [each["export"] for each in json.loads((other / "scores.json").read_text())] == ["best"]

    main(["export", str(other), str(tmp_path / "adapter"), "--adapter"])
    adapter = ModelCard.load(tmp_path / "adapter" / "README.md")
    assert (adapter.data.library_name, adapter.data.base_model_relation) == ("peft", "adapter")
    assert "for 4 steps" in adapter.text
    for each in (card, adapter):
        assert not re.search(f"{SECRET}|127.0|{tmp_path.name[:20]}", each.content.replace("\\", ""))

    main(["plot", str(run), str(other), "--output", str(tmp_path / "report.html")])
    page = Page(html := (tmp_path / "report.html").read_text())
    assert SECRET not in html
    assert ("svg" in page.tags, "script" in page.tags, [link for link in page.links if link[0] != "#"]) == (
        True,
        False,
        [],
    )
    assert all(
        f"{words}\n" in page.text for words in (HOSTILE, "model.learning_rate\n0.01\n0.02", "brier_score", "held out")
    )
    assert "max_length" not in page.text


def test_an_edited_card_is_never_replaced(tmp_path, loopback_only):
    module = SFTModule(saved_model(tmp_path / "base"))
    for _ in range(2):
        module.export(tmp_path / "export")
    (tmp_path / "export" / "README.md").write_text("My own words.")
    with pytest.raises(UserError, match=r"README.md has been edited"):
        module.export(tmp_path / "export")
    main(["evaluate", str(tmp_path / "export"), "--tasks", str(write_task(tmp_path))])
    assert (tmp_path / "export" / "README.md").read_text() == "My own words."
    assert json.loads((tmp_path / "export" / "scores.json").read_text())[0]["how"] == "0-shot, chat"


def test_the_chat_remembers_its_turns_until_it_is_cleared_and_streams_what_generate_gives(
    tmp_path, capsys, monkeypatch
):
    SFTModule(saved_model(tmp_path / "base", seed=1)).export(tmp_path / "export")
    model, messages, expected = AutoModelForCausalLM.from_pretrained(tmp_path / "export"), [], []
    for question in ("one", "two"):
        messages.append({"role": "user", "content": question})
        prompt = BYTES.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": BYTES.decode(ids)})
        expected.append(messages[-1]["content"])
    assert "<" not in expected[0], "transformers would read a tag in the history as a special token"
    shown = []
    monkeypatch.setattr("lightning_llm.cli.generate._show", shown.append)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n/clear\none\n"))
    main(["generate", str(tmp_path / "export"), "--temperature=0", "--max_new_tokens=12"])
    assert "".join(shown) == "".join([*expected, expected[0]])
    assert len(shown) > 6


def check_against_lm_eval(model, folder, capsys, *theirs):
    task, name = str(write_task(folder)), str(model)
    capsys.readouterr()
    main(["evaluate", name, "--tasks", task, "--json", "--device=cpu"])
    (ours,) = json.loads(capsys.readouterr().out)[name]
    command = f"-m lm_eval run --model hf --model_args pretrained={name} --tasks {task} --device cpu".split()
    quiet = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    subprocess.run(
        [sys.executable, *command, *theirs, "--output_path", folder / "out"], env=quiet, check=True, timeout=280
    )
    results = json.loads(next((folder / "out").rglob("results*.json")).read_text())["results"]["sums"]
    assert ours["metrics"] == pytest.approx({metric: results[f"{metric},none"] for metric in ("acc", "brier_score")})
    assert ours["stderr"]["acc"] == pytest.approx(results["acc_stderr,none"])


@pytest.mark.acceptance
def test_a_pretrained_model_gets_the_figures_of_lm_evals_own_command(tmp_path, capsys):
    check_against_lm_eval("HuggingFaceTB/SmolLM2-135M", tmp_path, capsys)


@pytest.mark.acceptance
def test_a_chat_model_gets_those_of_lm_eval_with_its_template(tmp_path, capsys):
    SFTModule(saved_model(tmp_path / "base")).export(tmp_path / "export")
    check_against_lm_eval(tmp_path / "export", tmp_path, capsys, "--apply_chat_template")
