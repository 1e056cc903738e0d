"""What a user gets from pip, away from the checkout and without an extra."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness.promises import metrics
from tests.harness.tiny import documents, write_jsonl

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TINY = "--trainer.max_steps=2 --trainer.accelerator=cpu"
TEXT_TASKS = [
    f"fit -c configs/pretrain.yaml {TINY} --data.train=text.jsonl --data.val_size=2",
    f"fit -c configs/mlm.yaml {TINY} --data.train=text.jsonl --data.val_size=2",
    f"fit -c configs/sft.yaml {TINY} --data.train=demo://sums --model.sample_max_new_tokens=2",
    f"fit -c configs/dpo.yaml {TINY} --model.sample_max_new_tokens=2",
    f"fit -c configs/grpo.yaml {TINY} --model.model=runs/sft/model --data.val_size=2",
    f"fit -c configs/distill.yaml {TINY} --model.teacher=runs/sft/model --model.sample_max_new_tokens=2",
    "inspect -c configs/dpo.yaml",
    "estimate -c configs/sft.yaml --gpu=T4",
    "prepare -c configs/dpo.yaml --processes=1",
    "export runs/sft exported",
    "generate exported --prompt=1+1 --max_new_tokens=2",
]
MATH = "--model.model=runs/sft/model --model.reward_funcs=[lightning_llm.math_answer_reward]"
NEEDS_AN_EXTRA = [
    ("speech", "fit -c configs/asr.yaml"),
    ("speech", "transcribe runs/sft a.wav"),
    ("images", "fit -c configs/sft_images.yaml"),
    ("lora", "fit -c configs/sft.yaml --model.lora=true"),
    ("quantize", "fit -c configs/sft.yaml --model.optimizer=adamw_8bit"),
    ("evaluate", "evaluate runs/sft --tasks=piqa"),
    ("math", f"fit -c configs/grpo.yaml {MATH} --trainer.default_root_dir=runs/math"),
    ("plot", "plot runs/sft"),
    ("s3", "inspect -c configs/sft.yaml --data.train=s3://bucket/a.jsonl"),
    ("modelscope", "inspect -c configs/sft.yaml --data.train=ms://owner/name/a.jsonl"),
    ("datasets", "inspect -c configs/sft.yaml '--data.train={path: owner/name, split: train}'"),
    ("deepspeed", "fit -c configs/sft.yaml -c configs/trainer/deepspeed_zero2.yaml"),
    ("deepspeed", "fit -c configs/sft.yaml --trainer.strategy=deepspeed_stage_2"),
]
NO_TENSORBOARD = "fit -c configs/sft.yaml --trainer.logger=TensorBoardLogger --trainer.logger.save_dir=logs"
# One process for all the commands, as importing torch takes longer than any of them.
DRIVER = """
import contextlib, io, json, shlex, sys
from lightning_llm.cli import main
results = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(shlex.split(command))
            results[command] = [0, said.getvalue()]
        except SystemExit as stop:
            results[command] = [stop.code, said.getvalue()]
print(json.dumps([sys.modules["lightning_llm"].__file__, results]))
"""


def run(*command, cwd, timeout=250, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"capture_output": True, "text": True, "check": False}
    ended = subprocess.run(command, cwd=cwd, env=inherited | environment, timeout=timeout, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def check_commands(python, folder):
    """Returns the file that the package was imported from."""
    folder.mkdir()
    write_jsonl(folder / "text.jsonl", documents(60))
    commands = ["init .", *TEXT_TASKS, NO_TENSORBOARD, *(command for _, command in NEEDS_AN_EXTRA)]
    ended = run(python, "-c", DRIVER, *commands, cwd=folder, HF_HUB_OFFLINE="1")
    home, results = json.loads(ended.stdout.splitlines()[-1])
    for command in TEXT_TASKS:
        assert results[command][0] == 0, results[command][1]
        assert not re.search("(?i)warn|site-packages", results[command][1])
    for task in ("pretrain", "mlm", "sft", "dpo", "grpo", "distill"):
        assert [row["step"] for row in metrics(folder / "runs" / task)] == [1, 2]
    assert results[NO_TENSORBOARD][1].startswith("Error: Neither `tensorboard` nor")
    for extra, command in NEEDS_AN_EXTRA:
        code, said = results[command]
        assert code == 1
        # A reward function is first called once the data has been read.
        said = said.partition("\n")[2] if extra == "math" else said
        assert re.fullmatch(rf'Error: [^;\n]* Install the extra: pip install "lightning-llm\[{extra}\]"\n', said), said
    return Path(home)


def link_dependencies(site):
    """What a plain install would bring, as links to this environment's copies: as clean, and at no cost."""
    needed, waiting = set(), list(map(Requirement, PROJECT["dependencies"]))
    while waiting:
        wanted = waiting.pop()
        for extra in {(canonicalize_name(wanted.name), each) for each in ("", *wanted.extras)} - needed:
            needed.add(extra)
            further = map(Requirement, metadata.requires(wanted.name) or ())
            waiting += [each for each in further if not each.marker or each.marker.evaluate({"extra": extra[1]})]
    installed = map(metadata.distribution, {name for name, _ in needed})
    tops = {file.parts[0]: each.locate_file(file.parts[0]) for each in installed for file in each.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(tops[name])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.slow
def test_the_wheel_holds_the_package_its_configs_and_py_typed(wheel):
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "lightning_llm").rglob("*.py")}
    configs = {f"lightning_llm/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "configs").rglob("*.*")}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == sources | configs | {"lightning_llm/py.typed", "lightning_llm/__init__.pyi"}


@pytest.mark.slow
def test_without_extras_the_text_tasks_work_and_the_rest_name_their_extra(wheel, tmp_path):
    assert {extra for extra, _ in NEEDS_AN_EXTRA} == PROJECT["optional-dependencies"].keys() - {"dev", "notebooks"}
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    link_dependencies(site)
    zipfile.ZipFile(wheel).extractall(site)
    assert check_commands(tmp_path / "env/bin/python", tmp_path / "work").is_relative_to(site)


@pytest.mark.slow
def test_the_package_imports_and_prepares_data_without_what_windows_lacks(tmp_path):
    """A simulation. The libraries come first, since they ask for the platform's name and would see Linux."""
    program = """
import importlib, os, pkgutil, signal, sys
def import_all():
    for found in pkgutil.walk_packages(importlib.import_module("lightning_llm").__path__, "lightning_llm."):
        found.name.endswith("__main__") or importlib.import_module(found.name)
import_all()
for name in [name for name in sys.modules if name.startswith("lightning_llm")]:
    del sys.modules[name]
del os.register_at_fork, os.fork, os.sched_getaffinity, signal.SIGKILL, signal.SIGUSR1, signal.sigwaitinfo
sys.modules["resource"] = sys.modules["fcntl"] = None
import_all()
print(sys.modules["lightning_llm"].PretrainDataModule(sys.argv[1], tokenizer="bytes").report()["records_kept"])
"""
    path = write_jsonl(tmp_path / "a.jsonl", documents(9))
    assert run(sys.executable, "-c", program, path, cwd=ROOT).stdout.split() == ["9"]


@pytest.mark.acceptance
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_trains_from_the_shipped_config(source, request, tmp_path):
    """git installs the last commit. pip's own variables apply, such as `PIP_CONSTRAINT` for a small build of torch."""
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    scripts = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    run(scripts / "pip", "install", "--quiet", "--no-compile", package, cwd=tmp_path, timeout=1500)
    run(scripts / "lightning-llm", "init", "work", cwd=tmp_path)
    fit = (scripts / "lightning-llm", "fit", "--config", "configs/pretrain.yaml")
    said = run(*fit, cwd=tmp_path / "work", timeout=1500).stderr
    assert not re.search("(?i)warn|site-packages", said), said
    rows = metrics(tmp_path / "work/runs/pretrain")
    print(f"\n{source}: from {rows[0]} to {rows[-1]}")
    assert rows[0]["train/loss"] > 5
    assert rows[-1]["val/loss"] < 2.5
    home = check_commands(scripts / "python", tmp_path / "more")
    assert home.is_relative_to(scripts.parent)
    assert home.with_name("py.typed").is_file()
