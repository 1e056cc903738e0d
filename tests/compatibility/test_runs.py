"""A run that a release left unfinished ends as that release would have ended it, and its exports open."""

import csv
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from lightning_llm import ASRModule
from lightning_llm.cli import main
from tests import tasks
from tests.compatibility.examples import FOLDER
from tests.compatibility.runs import LAST_STEP, RUNS, SAVED_STEP, resume
from tests.harness.tiny import check_same_weights, exported
from tests.tasks import judges

ARCHIVES = sorted(FOLDER.glob("runs-*/*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parent.name}/{path.name.removesuffix('.tar.xz')}")
def task(request, tmp_path, monkeypatch):
    """Its files lie in the working folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    # The config of the release's GRPO run names its reward function where the tests then kept it.
    monkeypatch.setitem(sys.modules, "tests.modules", tasks)
    monkeypatch.setitem(sys.modules, "tests.modules.judges", judges)
    monkeypatch.setattr("tests.modules", tasks, raising=False)
    return request.param.name.removesuffix(".tar.xz")


def losses(folder):
    with Path(folder, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {(row["step"], name): float(row[name]) for row in rows for name in ("train/loss", "val/loss") if row[name]}


def data_state(step):
    checkpoint = torch.load(f"run/checkpoints/step-{step}.ckpt", weights_only=True)
    (state,) = (state for state in checkpoint.values() if isinstance(state, dict) and "cursor" in state)
    return state


def test_every_task_has_a_small_stored_run():
    assert {path.name.removesuffix(".tar.xz") for path in ARCHIVES} == RUNS.keys()
    assert max(path.stat().st_size for path in ARCHIVES) < 300_000


def test_a_stored_run_resumes_to_its_recorded_end(task, capsys):
    cursor, settings = (data_state(SAVED_STEP)[key] for key in ("cursor", "settings"))
    assert (cursor["start"]["epoch"], cursor["step_in_epoch"]) == (0, SAVED_STEP)
    resume()
    # A resume compares only the keys that both sides have, so a renamed one would turn its check off.
    assert settings.items() <= data_state(LAST_STEP)["settings"].items()
    assert f"after step {SAVED_STEP}." in "".join(capsys.readouterr())
    assert losses("run") == pytest.approx(losses("expected"), abs=1e-4)
    assert (str(LAST_STEP), "val/loss") in losses("run")
    check_same_weights(exported(Path("run/model")), exported(Path("expected")), 1e-4)


def test_a_stored_run_exports_and_its_best_model_opens(task):
    main(["export", "run", "exported"])
    check_same_weights(exported(Path("exported")), load_file("expected/saved.safetensors"))
    for folder in ("exported", "run/best"):
        if task.startswith("speech"):
            model = ASRModule(folder).model
        else:
            model = (AutoModelForMaskedLM if task.startswith("masked") else AutoModelForCausalLM).from_pretrained(
                folder
            )
            assert AutoTokenizer.from_pretrained(folder).encode("a") == list(b"a")
        stored = exported(Path(folder))
        check_same_weights({name: model.state_dict()[name] for name in stored}, stored, 0)
