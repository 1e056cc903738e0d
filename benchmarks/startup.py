"""How soon the command line answers `--help`, and a typo in a config."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks._harness import Options


def main(options: Options) -> None:
    print("\nThe command line")
    _run(options, "init", ".")
    _time(options, "--help", "fit", "--help")
    config = options.scratch / "configs" / "pretrain.yaml"
    config.write_text(config.read_text().replace("learning_rate:", "learning_rat:"))
    _time(options, "a typo in a config key", "learning_rat", "fit", "--config", str(config))
    if made := [name for name in ("cache", "runs") if (options.scratch / name).exists()]:
        raise SystemExit(f"The typo was found only after making {' and '.join(made)}.")
    print("The typo was reported before any cache or run folder was made")


def _time(options: Options, name: str, expected: str, *arguments: str) -> None:
    seconds = []
    for _ in range(options.repeats):
        began = time.perf_counter()
        output = _run(options, *arguments)
        seconds.append(time.perf_counter() - began)
        if expected not in output or "Traceback" in output:
            raise SystemExit(f"{name} gave: {output}")
    print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)


def _run(options: Options, *arguments: str) -> str:
    environment = os.environ | {"LIGHTNING_LLM_CACHE": str(options.scratch / "cache")}
    command = [sys.executable, "-m", "lightning_llm", *arguments]
    done = subprocess.run(command, cwd=options.scratch, env=environment, capture_output=True, text=True, timeout=300)
    return done.stdout + done.stderr
