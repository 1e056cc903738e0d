"""A mistake in a config is one line with a way out, and comes before any model or data is touched."""

import copy
from functools import reduce
from pathlib import Path

import pytest
import yaml

from lightning_llm.cli import main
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
