"""Configs as people write them, any locale, and data that tries to drive a terminal or a spreadsheet."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.cli import main
from lightning_llm.cli.config import Config
from lightning_llm.console import printable, printable_json
from lightning_llm.runtime.callbacks.journal import MetricsFile
from tests.harness.tiny import LLAMA, documents, write_jsonl

CONFIG = f"""\
# 配置
model:
  class_path: lightning_llm.PretrainModule
  init_args:
    model_config: {json.dumps(LLAMA)[:-1]}, rms_norm_eps: 1e-5}}
    learning_rate: 2e-5
data:
  class_path: lightning_llm.PretrainDataModule
  init_args:
    train: a.jsonl
    max_length: 1_000
    cache_limit: 50 GB
trainer: {{max_steps: 1, accelerator: cpu, default_root_dir: run}}
"""
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text(CONFIG, "utf-8")
    write_jsonl(tmp_path / "a.jsonl", [*documents(3), "猫 [/bold]" + ESCAPES])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_write_and_save_it(encoding):
    Path("config.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    built = Config("fit", "", ["--config=config.yaml"]).build()
    assert (built.data.max_length, built.data.data_pipeline.options.cache_limit) == (1000, 50 * 10**9)
    assert (built.model.hparams.learning_rate, built.model.hparams.model_config["rms_norm_eps"]) == (2e-5, 1e-5)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("[{path: a.jsonl, encodng: gbk}]", "there is no option encodng. Did you mean encoding?\n"),
        ("[{path: a.jsonl, max_nesting: 300}]", "max_nesting is 300, but it can be at most 250.\n"),
        ("{path: a.jsonl, weight: 1, quota: 1}", "has both a weight and a quota. Keep one.\n"),
        ("[1].jsonl", "config.yaml, line 10"),
    ],
)
def test_a_mistake_in_a_source_is_one_short_message(capsys, train, message):
    Path("config.yaml").write_text(CONFIG.replace("a.jsonl", train), "utf-8")
    with pytest.raises(SystemExit):
        main(["inspect", "--config=config.yaml"])
    assert message in (error := capsys.readouterr().err)
    assert len(error) < 250


def test_data_and_file_names_stay_text_in_the_terminal_and_in_the_run_folder(capsys):
    write_jsonl(name := Path("a;=1+1\x1bc\x07\x9b2J\r.jsonl"), documents(2, 2))
    write_jsonl(Path("b\udcff.jsonl"), [*documents(3, 1), {f"[link=x]{ESCAPES}": 1}])
    options = ["--config=config.yaml", "--data.max_bad_fraction=0.5", "--data.train=[a.jsonl, b*.jsonl]"]
    options += [f"--data.val={json.dumps([str(name), 'b*.jsonl'])}"]
    options += [f"--model.sample_prompts={json.dumps([ESCAPES])}", "--model.sample_max_new_tokens=1"]
    for command in (["inspect", "--samples=9"], ["fit"], ["validate"], ["prepare", "--processes=1"]):
        main([*command, *options])
    shown = "".join(capsys.readouterr())
    assert "[link=x]\\x1b]0;title\\x07" in shown
    assert "[/bold]\\x1b" in shown
    written = [Path("run", file).read_bytes().decode() for file in ("metrics.csv", "samples.jsonl", "data_report.json")]
    assert not set("\x1b\x07\x9b\r\u202e") & set(shown + "".join(written))
    assert "val/a_=1+1_" in written[0]


def test_no_heading_of_the_metrics_is_a_formula(tmp_path):
    MetricsFile(tmp_path / "metrics.csv", 0).append({"step": 1, "=1+1": -1.0, " @a\n-b": 2.0})
    with (tmp_path / "metrics.csv").open() as file:
        assert list(csv.reader(file)) == [["step", "'=1+1", "' @a -b"], ["1", "-1", "2"]]


@given(st.text(st.characters() | st.sampled_from(ESCAPES + "\udcff")))
def test_any_text_is_shown_without_a_control_character_and_json_loses_nothing(text):
    for shown in (printable(text), printable_json(text)):
        assert not {byte for byte in shown.encode() if byte < 32 or byte == 127} - set(b"\t\n")
        assert "\x9b" not in shown
    assert json.loads(printable_json(text)) == json.loads(json.dumps(text))


@pytest.mark.slow
def test_the_c_locale_changes_nothing_even_where_python_does_not_fall_back_to_utf8():
    Path("语料").mkdir()
    Path("a.jsonl").rename("语料/猫.jsonl")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    Path("config.yaml").write_text(CONFIG.replace("a.jsonl", "'*/*.jsonl'"), "utf-8")
    program = "from lightning_llm.cli import main\nfor c in ('inspect', 'fit'): main([c, '--config=config.yaml'])"
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=200)
    assert ended.returncode == 0, ended.stderr.decode()
    tokens = sum(len(json.loads(line)["text"].encode()) + 1 for line in Path("语料/猫.jsonl").read_text().splitlines())
    assert json.loads(Path("run/data_report.json").read_bytes())["tokens"] == tokens
