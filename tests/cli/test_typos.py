"""A mistake in a config is one line with a way out, and comes before any model or data is touched."""

import copy
import inspect
import subprocess
import sys
from functools import reduce
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

import pytest
import yaml
from jsonargparse import ArgumentParser
from lightning import Trainer

from lightning_llm import UserError
from lightning_llm.cli import main
from lightning_llm.cli.signatures import public_options, task_classes, trainer_options
from lightning_llm.cli.spelling import check_spelling
from lightning_llm.compat.jsonargparse import options_of
from tests.harness.tiny import LLAMA

# Neither the data nor the tokenizer exists, so whatever touched them first would give another message.
CONFIG = {
    "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA}},
    "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": {"train": "no.jsonl", "tokenizer": "./no"}},
}
MODEL, DATA = "model.init_args", "data.init_args"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def refused(*arguments, config=CONFIG):
        Path("config.yaml").write_text(yaml.safe_dump(config))
        with pytest.raises(SystemExit, match="1"):
            main(["fit", *arguments])
        (line,) = capsys.readouterr().err.splitlines()
        assert line.isprintable()
        return line.removeprefix("Error: ")

    return refused


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("trainr.max_steps", 1, "there is no option trainr. Did you mean trainer?"),
        ("trainer.max_step", 1, "trainer: there is no option max_step. Did you mean max_steps?"),
        ("trainer.callbacks", [{"class_path": "Timer", "init_args": {"duraton": "1"}}], "Did you mean duration?"),
        ("model.classpath", "a", "but has classpath. Did you mean class_path?"),
        ("model.learning_rate", 1, "but has learning_rate. A class's options go under its init_args."),
        ("model.class_path", "lightning_llm.SFTModul", "Did you mean lightning_llm.SFTModule?"),
        (f"{MODEL}.max_length", 8, "model: there is no option max_length. It belongs under data."),
        (f"{MODEL}.schedule", "cosin", "model.schedule is cosin, but it must be one of constant, linear, cosine,"),
        (f"{MODEL}.lora.lora_alfa", 8, "Did you mean lora_alpha?"),
        (f"{MODEL}.optimizer", {"class_path": "torch.optim.SGD", "init_args": {"momentun": 1}}, "mean momentum?"),
        (f"{MODEL}.model_config.hiden_size", 8, "Did you mean hidden_size?"),
        (f"{MODEL}.model_config", {"model_type": "llava", "text_config": {"hiden_size": 8}}, "mean hidden_size?"),
        (f"{MODEL}.model_kwargs.dtpye", "float32", "Did you mean dtype?"),
        (f"{DATA}.train", ["a", {"path": "b", "wieght": 1}], "data.train: there is no option wieght. Did you mean w"),
        (f"{DATA}.max_length", 1e3, "data.max_length is 1000.0, but it must be a whole number. Write 1000."),
        (f"{DATA}.shuffle", "maybe", "data.shuffle is maybe, but it must be true or false."),
    ],
)
def test_a_typo_at_any_depth_of_a_file(refusal, key, value, message):
    *parents, name = key.split(".")
    reduce(lambda section, part: section.setdefault(part, {}), parents, config := copy.deepcopy(CONFIG))[name] = value
    assert message in refusal("--config=config.yaml", config=config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-c config.yaml --max_steps 3", "there is no option max_steps. It belongs under trainer."),
        ("-c config.yaml --dta.max_length 3", "there is no option dta. Did you mean data?"),
        ("-c config.yaml --trainer.max_steps 1e4", "but it must be a whole number. Write 10000."),
        ("-c config.yaml --data.init_args.max_lenght=3", "data: there is no option max_lenght. Did you mean max_l"),
        ("-c config.yaml --data.tokenizer 7 --model.schedul linear", "model: there is no option schedul. Did"),
        ("-c config.yaml --trainer.callbacks+=Timer --save_evry 1", "there is no option save_evry. Did you mean s"),
        ("-c config.yaml --trainer.callbacks Timer --trainer.callbacks.duraton 1", "Did you mean duration?"),
        ("-c config.yaml --model SFTModul", "Did you mean lightning_llm.SFTModule?"),
        ("-c config.yaml --model torch.nn.Linear", "subclass of LightningModule"),
        ("-c config.yaml --trainer.callbacks EarlyStopping", "monitor"),
        ("-c config.yaml --trainer.max_steps", "max_steps"),
        ("-c nowhere.yaml", "nowhere.yaml"),
        ("config.yaml", "Did you mean --config config.yaml?"),
        ("", "Give --config FILE"),
        ("--data.help", "--data.help needs a class: lightning_llm.ASRDataModule, lightning_llm.Class"),
    ],
)
def test_a_slip_on_the_command_line(refusal, arguments, message):
    assert message in refusal(*arguments.split())


def test_a_misspelt_command(capsys):
    with pytest.raises(SystemExit):
        main(["inspekt"])
    assert "Did you mean inspect?" in capsys.readouterr().err


def test_a_file_that_is_no_config(refusal):
    assert "config.yaml must hold sections such as model" in refusal("-c", "config.yaml", config=["a"])


def test_a_refused_value_shows_no_password(refusal):
    assert "hunter2" not in refusal("-c", "config.yaml", "--data.max_length", "https://me:hunter2@example.org/a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --model.learning_rat 1", "Did you mean learning_rate?"),
        ("fit --model.schedule cosin", "Did you mean cosine?"),
        ("fit --model.max_length 8", "It belongs under data."),
        ("fit --model lightning_llm.SFTModul", "Did you mean lightning_llm.SFTModule?"),
        ("fit --save_evry 1", "Did you mean save_every?"),
        ("estimate --devices 8 --trainer.max_step 1", "Did you mean max_steps?"),
        ("inspect --json --data.train {path:\ta,wieght:\t1}", "Did you mean weight?"),
    ],
)
def test_a_misspelt_name_is_reported_before_torch_is_imported(tmp_path, arguments, message):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    command, *flags = (word.replace("\t", " ") for word in arguments.split(" "))
    program = "import sys\nfrom lightning_llm.cli import main\ntry: main()\nfinally: print('torch' in sys.modules)"
    ended = subprocess.run(
        [sys.executable, "-c", program, command, "-c", path, *flags], capture_output=True, text=True, timeout=100
    )
    assert message in ended.stderr
    assert (ended.returncode, ended.stdout) == (1, "False\n")


@pytest.mark.parametrize("path", [*task_classes("model"), *task_classes("data"), "lightning_llm.Source"])
def test_the_options_read_from_the_source_are_those_of_the_parser(path):
    (parser := ArgumentParser()).add_class_arguments(resolve_name(path), fail_untyped=False)
    parsed, read = options_of(parser), public_options(path.rpartition(".")[2])
    assert read.keys() == parsed.keys()
    for name, choices in read.items():
        hint = parsed[name]
        kinds = [hint] if get_origin(hint) is Literal else [each for each in get_args(hint) if each is not type(None)]
        assert not choices or [get_args(kind) for kind in kinds] == [choices], name


def test_the_trainers_options_are_read_from_its_source():
    assert list(trainer_options()) == list(inspect.signature(Trainer).parameters)


def test_the_options_of_a_class_of_ones_own_are_left_to_the_parser(tmp_path):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    own = ["-c", str(path), "--model", "mine.Task", "--model.penalty", "1", "--compare", "a", "b"]
    check_spelling(own, has_own_options=True)
    with pytest.raises(UserError, match="no option penalty"):
        check_spelling(own[:2] + own[4:], has_own_options=True)
