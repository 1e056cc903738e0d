"""Every block of the manual runs: a page at a time, in a fresh folder, for one step, on stand-ins."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import yaml

from docs.hooks import parser_of
from lightning_llm import PretrainDataModule, Source
from lightning_llm.cli import main
from lightning_llm.cli.config import Config
from lightning_llm.core.descriptions import ModelInfo
from tests.manual.pages import PAGES, ROOT, blocks, name_of
from tests.manual.stand_ins import add_record, as_after_the_sft_recipe, remote_files, write_stand_ins

pytestmark = pytest.mark.slow
WHOLE_FIT = L.Trainer.fit
ONLY_PARSED = {
    "--trainer.devices": "tests/runtime runs every strategy",
    "recipes/gsm8k": "tests/cli runs it on a file of the real problems",
    "recipes/cortex": "tests/cli runs all seven stages",
    "muon_pretrain": "tests/cli runs it on a tiny model",
    "runs/cluster": "only the cluster's job makes that run",
    "h100": "tests/cli runs it on a tiny model",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    write_stand_ins(folder := tmp_path_factory.mktemp("manual") / "files")
    main(["init", str(folder)])
    return folder


@pytest.fixture
def trained(stand_ins, tmp_path, monkeypatch):
    """In a copy of the stand-ins, with each fit cut to one step. Gives the losses of those steps."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("LIGHTNING_LLM_CACHE", str(stand_ins.parent / "cache"))
    monkeypatch.setattr("lightning_llm.demos.models._MOST_STEPS", 2)
    monkeypatch.syspath_prepend(Path.cwd())
    losses = []

    def one_step(trainer, *arguments, **options):
        trainer.fit_loop.epoch_loop.max_steps = 1 + len(list(Path(trainer.default_root_dir).glob("checkpoints/*")))
        trainer.limit_val_batches = 1
        WHOLE_FIT(trainer, *arguments, **options)
        losses.append(trainer.callback_metrics["train/loss"])

    monkeypatch.setattr(L.Trainer, "fit", one_step)
    return losses


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_block_runs(page, trained, request, loopback_only):
    if page.name == "remote.md":
        request.getfixturevalue("server").commit(remote_files())
        request.getfixturevalue("s3").put_object(Bucket="corpus", Key="shards/0.tar", Body=b"shard")
    if page.name == "dpo.md":
        as_after_the_sft_recipe(Path.cwd())
    found = blocks(page)
    for block in (block for block in found if block.language == "json"):
        assert Path(block.file).is_file(), "A record's fence names the file that it belongs in."
        add_record(Path(block.file), block.text)
    for block in (block for block in found if block.language not in ("json", "text")):
        if block.file:
            Path(block.file).write_text(block.text)
        else:
            {"bash": run_shell, "python": run_python, "yaml": read_sources}[block.language](block.text)
    assert all(loss.isfinite() for loss in trained)
    for report in (json.loads(path.read_bytes()) for path in Path().rglob("data_report.json")):
        assert all(re.search("held.out|duplicate|overlaps quiz", reason) for reason in report["dropped"])


def run_python(text):
    """From a file, since a task's cache is keyed on its source."""
    (path := Path(f"example_{len(list(Path().glob('example_*')))}.py").absolute()).write_text(text)
    exec(compile(text, path, "exec"), {"__name__": "__main__"})


def read_sources(text):
    """A block of YAML holds options of the data. Those that name local stand-ins are read."""
    settings = yaml.safe_load(text)
    Config("fit", "", ["--config=configs/pretrain.yaml", *(f"--data.{k}={json.dumps(v)}" for k, v in settings.items())])
    given = settings["train"] if isinstance(settings["train"], list) else [settings["train"]]
    sources = [Source(**source) for source in given]
    if all(Path(source.path).exists() for source in sources):
        data = PretrainDataModule(sources, tokenizer="bytes", decontaminate=settings.get("decontaminate"))
        data.introduce(ModelInfo(lambda: None, {}, max_tokens=50_000))
        assert len(data.report()["sources"]) == len(sources)


def run_shell(text):
    for line in text.replace("\\\n", " ").splitlines():
        if loop := re.fullmatch(r"for (\w+) in (\S+); do (.*?)( \|\| break)?; done", line):
            commands = [loop[3].replace(f"${loop[1]}", str(file)) for file in sorted(Path().glob(loop[2]))]
            assert commands
            run_shell("\n".join(commands))
        elif words := shlex.split(line, comments=True):
            run_command([word for word in words if not re.match(r"[A-Z_]+=", word)])


def run_command(words):
    match words:
        case ["lightning-llm", command, *arguments] if any(mark in " ".join(arguments) for mark in ONLY_PARSED):
            parse(command, arguments)
        case ["lightning-llm", "estimate", *arguments]:
            with patch.object(L.Trainer, "fit", WHOLE_FIT):
                main(["estimate", *arguments])
        case ["lightning-llm", *arguments]:
            try:
                main(arguments)
            except SystemExit as stop:
                assert not stop.code, words  # noqa: PT017
        case ["torchrun", *rest]:
            start = rest.index("-m")
            assert rest[start + 1] == "lightning_llm"
            parse(rest[start + 2], rest[start + 3 :])
        case ["sbatch", script, *arguments]:
            parse(Path(script).stem, arguments)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True, timeout=60)
        case ["pip", "install", project]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert project.startswith(".")
            assert set(re.findall(r"\w+", project)) <= extras.keys()
        case ["python", "-m", module, *_]:
            assert find_spec(module)
        case ["pytest", *arguments]:
            assert all((ROOT / name).exists() for name in arguments if "/" in name)
        case ["hf" | "modelscope", "upload", _, folder]:
            assert Path(folder, "README.md").is_file()
        case ["cd", folder]:
            os.chdir(folder)
        case ["cp", "-r", "path/to/Cortex/tokens", "tokens"]:
            first = yaml.safe_load(Path("configs/recipes/cortex/1_pretrain_short.yaml").read_text())
            assert Path(first["data"]["init_args"]["tokenizer"]) == Path("tokens")
        case _:
            pytest.fail(f"No rule says how to check: {shlex.join(words)}")


def parse(command, arguments):
    parsed = parser_of(command).parse_args(arguments)
    assert "data" not in parsed or parsed.data.class_path.startswith("lightning_llm.")


@pytest.mark.parametrize("script", sorted(ROOT.glob("configs/slurm/*")), ids=lambda path: path.name)
def test_a_slurm_script_hands_the_parser_a_valid_command(script, tmp_path, monkeypatch):
    """With a `srun` that starts one task here, and a `lightning-llm` that writes down its arguments."""
    programs = {"srun": 'while [ "$1" != bash ]; do shift; done; exec "$@"', "lightning-llm": 'printf "%s\\n" "$@"'}
    for name, program in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / name).chmod(0o755)
    job = dict.fromkeys(("SLURM_NNODES", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK"), "2")
    job |= {"SLURMD_NODENAME": "n1", "HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    (example,) = re.findall(r"^# +sbatch \S+ (.*)", script.read_text(), re.MULTILINE)
    started = subprocess.run(["bash", script, *example.split()], env=job, check=True, capture_output=True, timeout=60)
    command, *arguments = started.stdout.decode().splitlines()
    monkeypatch.chdir(ROOT)
    assert command == script.stem
    parse(command, arguments)
