import argparse
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_llm import TaskDataModule
from lightning_llm.cli import COMMANDS, main
from lightning_llm.cli.config import Config
from lightning_llm.cli.signatures import task_classes

CLASSES = [["fit", f"--{section}.help", path] for section in ("model", "data") for path in task_classes(section)]
SOURCE = ["fit", "--data.help", "lightning_llm.SFTDataModule", "--data.train.help", "lightning_llm.Source"]


class Undocumented(TaskDataModule):
    def __init__(self, size: int = 1): ...


@pytest.fixture
def options_without_help(monkeypatch):
    shown, format_help = [], argparse.ArgumentParser.format_help
    monkeypatch.setattr(argparse.ArgumentParser, "format_help", lambda self: shown.append(self) or format_help(self))

    def find(arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        options = [each for action in shown[-1]._actions for each in getattr(action, "_choices_actions", [action])]
        assert options
        # jsonargparse stands in for a missing text with a word in capitals.
        return [
            each.dest for each in options if each.help != argparse.SUPPRESS and not re.search("[a-z]", each.help or "")
        ]

    return find


@pytest.mark.parametrize(
    "arguments", [["--help"], *([command, "--help"] for command in COMMANDS), *CLASSES, SOURCE], ids=" ".join
)
def test_every_option_has_help_text(arguments, options_without_help, capsys):
    assert options_without_help(arguments) == []
    assert not re.search(r"lightning_llm\.[a-z]", capsys.readouterr().out), "A private name is shown."


def test_an_option_without_help_text_would_be_found(options_without_help):
    assert options_without_help(["fit", "--data.help", f"{__name__}.Undocumented"]) == ["data.size"]


def test_the_top_level_help_imports_no_library():
    program = "import sys; had = set(sys.modules)\nfrom lightning_llm.cli import main\ntry: main(['--help'])\n"
    program += "finally: print({name.split('.')[0] for name in sys.modules.keys() - had} - sys.stdlib_module_names)"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert "inspect" in ended.stdout
    assert ended.stdout.endswith("{'lightning_llm'}\n")


def test_a_class_path_may_name_a_file_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    Path("own_task.py").write_text("import lightning_llm\nclass Own(lightning_llm.TaskDataModule): pass\n")
    built = Config("fit", "", ["--model=lightning_llm.PretrainModule", "--data=own_task.Own"]).build()
    assert type(built.data).__name__ == "Own"
