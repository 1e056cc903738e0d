"""`python -m benchmarks.gpu` runs every check that fits its time, and exits with 1 unless ours all pass."""

import argparse
import multiprocessing
import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks._harness import OURS, Options
from benchmarks._models import DRAWN
from benchmarks.gpu import checks, data, speed
from benchmarks.gpu.report import Report

_PACKAGES = ("torch", "transformers", "lightning", "triton", "trl", "flash_attn", "liger_kernel")
# Each side is forked from a process that has imported these, and has not touched the GPU.
_PRELOADED = ["lightning_llm.tasks.sft", "lightning_llm.tasks.pretrain", "transformers.trainer"]
_UNTIMED = {
    "CUDA tests": checks.cuda_tests,
    "kill and resume": checks.kill_and_resume,
    "QLoRA recipe": partial(checks.recipe, "qlora_7b", "chat"),
    "Muon recipe": partial(checks.recipe, "muon_pretrain", "text"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="A tiny model, and the CPU if there is no GPU.")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"), help="The report.")
    parser.add_argument("--minutes", type=float, default=8.5, help="What has not run by then is left out.")
    arguments = parser.parse_args()
    report = Report(arguments.output, arguments.minutes)
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    multiprocessing.set_forkserver_preload(_PRELOADED)

    import torch

    from lightning_llm.modeling.gpus import peak_flops

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.tiny:
        parser.error("there is no GPU. --tiny tries the check itself on the CPU")
    model, name = "tiny" if arguments.tiny else "1B", torch.cuda.get_device_name() if device == "cuda" else "CPU"
    report.note(device=name, model=model, versions=_versions())
    with tempfile.TemporaryDirectory() as scratch:
        options = _prepared(Path(scratch), device, model)
        # These are not timed, so they share the device.
        with ThreadPoolExecutor() as pool:
            for title, check in _UNTIMED.items():
                pool.submit(report.run, title, arguments.minutes * 20, partial(check, options))
        for turn in speed.turns(options):
            take = partial(speed.take, turn, options, peak_flops(torch.device(device)))
            report.run(f"{turn.task}: {turn.name}", arguments.minutes * 15, take)
            report.note(summary=speed.summary(report.checks))
    report.note(finished=True, passed=(passed := _has_passed(report)))
    print(f"{'Passed' if passed else 'Failed'}. The report is {arguments.output}.")
    sys.exit(not passed)


def _prepared(scratch: Path, device: str, model: str) -> Options:
    sizes, vocabulary = speed.SIZES[model], DRAWN[model]["vocab_size"]
    data.write_tokenizer(scratch / "tokenizer", vocabulary)
    data.write_records(scratch / "data", vocabulary, 2 * sizes.blocks.timed_tokens, sizes.records)
    options = Options(scratch / "data", scratch, 1, device, model, tokenizer=str(scratch / "tokenizer"), bf16=True)
    return replace(options, batch_tokens=sizes.batch_tokens, records_a_step=sizes.records_a_step)


def _versions() -> dict[str, Any]:
    installed = {each.name.lower().replace("-", "_"): each.version for each in distributions()}
    return {"python": platform.python_version()} | {name: installed.get(name) for name in _PACKAGES}


def _has_passed(report: Report) -> bool:
    """A peer may run out of memory or time. No check may fail, and each of ours must finish."""
    for name, entry in report.checks.items():
        is_peer = ": " in name and OURS not in name
        if entry["status"] not in ("passed", "skipped", *(("out of memory", "out of time") if is_peer else ())):
            return False
    return all(task["sides_agree"] for task in report.content["summary"].values())


if __name__ == "__main__":
    main()
