"""Whether it is right on this device: the tests that are marked `cuda`, a run that is killed and resumed, recipes."""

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
from benchmarks._models import DRAWN, TINY_LLAMA
from benchmarks.gpu.report import Entry

ROOT = Path(__file__).parents[2]
# Every task under every strategy takes an hour.
_TOO_LONG = "test_strategies.py"
_STEPS, _KILLED_AFTER = 60, 10
_RECIPE_STEPS = 12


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


def recipe(name: str, records: str, options: Options, seconds: float) -> Entry:
    """A shipped recipe on the drawn model and data. It must learn, and on a GPU take the memory that was estimated."""
    folder, deadline = options.scratch / name, time.monotonic() + seconds
    model = {"model": None, "model_config": DRAWN[options.model], "sample_prompts": None, "learning_rate": 1e-3}
    sizes = {"max_length": min(options.batch_tokens // 4, 2048), "batch_tokens": options.batch_tokens // 4}
    data = {"train": str(options.data / records), "tokenizer": options.tokenizer, "val_size": None}
    data |= {"cache_dir": str(options.scratch / "cache"), "batches_per_step": 2} | sizes
    trainer = {"max_steps": _RECIPE_STEPS, "max_epochs": -1, "accelerator": options.device, "devices": 1}
    # The file of a recipe would be merged with a model_config, and an argument replaces it.
    sections = {"model": model, "data": data, "trainer": trainer | {"default_root_dir": str(folder)}}
    arguments = [f"--config=configs/recipes/{name}.yaml"]
    arguments += [f"--{section}.{key}={_typed(own[key])}" for section, own in sections.items() for key in own]
    outputs = []
    for command in (["estimate", "--json"], ["fit"]):
        code, output = _run(["lightning_llm", *command, *arguments], options.scratch / f"{name}.log", deadline)
        if code:
            raise RuntimeError(output)
        outputs.append(output)
    estimated = json.JSONDecoder().raw_decode(outputs[0][outputs[0].index("{\n") :])[0]["peak_memory_bytes"] / 1e9
    (first, *_, last), peak = _losses(folder), _column(folder, "train/peak_memory_gb")[-1]
    entry = {"first_loss": first, "last_loss": last, "peak_memory_gb": peak, "estimated_gb": estimated}
    is_foreseen = options.device == "cpu" or peak <= 1.15 * estimated
    return entry | {"status": "passed" if last < first and is_foreseen else "failed"}


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _losses(run: Path) -> list[float]:
    return _column(run, "train/loss")


def _column(run: Path, name: str) -> list[float]:
    with (run / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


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
