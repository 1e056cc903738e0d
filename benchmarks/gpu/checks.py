"""Whether it is right on this device: the tests that are marked `cuda`, and a run that is killed and resumed."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from benchmarks._harness import Options
from benchmarks._models import TINY_LLAMA
from benchmarks.gpu.report import Entry

ROOT = Path(__file__).parents[2]
# Every task under every strategy takes an hour.
_TOO_LONG = "test_strategies.py"
_STEPS, _KILLED_AFTER = 60, 10


def cuda_tests(options: Options, seconds: float) -> Entry:
    """Only their files are collected, since others import packages that a GPU's machine may lack."""
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if "mark.cuda" in path.read_text("utf-8")]
    results = options.scratch / "tests.xml"
    arguments = ["-m", "cuda", "-q", "-p", "no:cacheprovider", f"--junitxml={results}"]
    arguments += ["--numprocesses=4"] if options.device == "cuda" else []
    chosen = sorted(str(path) for path in files if path.name != _TOO_LONG)
    code, output = _run(["pytest", *arguments, *chosen], options.scratch / "tests.log", time.monotonic() + seconds)
    if code:
        raise RuntimeError(output)
    counts = ElementTree.parse(results).getroot()[0].attrib
    ran = int(counts["tests"]) - int(counts["skipped"])
    return {"status": "passed" if ran else "skipped", "ran": ran, "skipped": int(counts["skipped"])}


def kill_and_resume(options: Options, seconds: float) -> Entry:
    """With the command line's defaults. A GPU adds in an order of its own, so the weights are only close."""
    from safetensors.torch import load_file

    folder, deadline = options.scratch, time.monotonic() + seconds
    model = {"model_config": {key: value for key, value in TINY_LLAMA.items() if key != "vocab_size"}}
    data = {"train": str(options.data / "text"), "tokenizer": "bytes", "max_length": 256, "batch_tokens": 512}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": model},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data | {"batches_per_step": 2}},
        "trainer": {"max_steps": _STEPS, "accelerator": options.device, "devices": 1},
        "save_every": _KILLED_AFTER,
    }
    (path := folder / "config.json").write_text(json.dumps(config))

    def fit(run: str, kill_when: Callable[[], bool] | None = None) -> str:
        command = ["lightning_llm", "fit", f"--config={path}", f"--trainer.default_root_dir={folder / run}"]
        code, output = _run([*command, f"--data.cache_dir={folder / 'cache'}"], folder / "fit.log", deadline, kill_when)
        if code != (-signal.SIGKILL if kill_when else 0):
            raise RuntimeError(f"It ended with status {code}:\n{output}")
        return output

    announced = next(line for line in fit("unbroken").splitlines() if " runs in " in line)
    fit("killed", lambda: any((folder / "killed" / "checkpoints").glob("*.ckpt")))
    if "Resuming" not in fit("killed"):
        raise RuntimeError("It started again instead of resuming.")
    ours, theirs = (load_file(folder / run / "model" / "model.safetensors") for run in ("killed", "unbroken"))
    weights = max(float((ours[name] - theirs[name]).norm() / theirs[name].norm()) for name in theirs)
    losses = max(abs(a - b) for a, b in zip(_losses(folder / "killed"), _losses(folder / "unbroken"), strict=True))
    entry = {"announced": announced, "largest_weight_difference": weights, "largest_loss_difference": losses}
    is_fast = options.device == "cpu" or ("bf16-mixed" in announced and "kernel" in announced)
    return entry | {"status": "passed" if weights < 0.01 and losses < 0.005 and is_fast else "failed"}


def _losses(run: Path) -> list[float]:
    with (run / "metrics.csv").open() as file:
        return [float(row["train/loss"]) for row in csv.DictReader(file)]


def _run(
    module: Sequence[str], log: Path, deadline: float, kill_when: Callable[[], bool] | None = None
) -> tuple[int, str]:
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *module], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while process.poll() is None and not (kill_when and kill_when()):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.01)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait(), log.read_text("utf-8", "replace")
