"""Running several sides in turn, each in a new process, and printing how they compare."""

import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Options:
    data: Path
    scratch: Path
    repeats: int
    device: str


@dataclass(frozen=True)
class Result:
    """What one turn of one side did."""

    seconds: float
    work: float
    """Real tokens, or whatever else the sides are compared by."""
    check: Any = None
    """Something that all sides must agree on, such as a loss."""
    peak_memory: float = 0


Side = Callable[[Path], Result]
"""Gets an empty folder. It must be picklable: a module's function, or a `partial` of one."""


class StepClock:
    """Times training from the end of the first step, which pays for warming up. Call `tick` after each step."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._ticks: list[float] = []

    def tick(self, *_: object, **__: object) -> None:
        if self._device == "cuda":
            import torch

            torch.cuda.synchronize()
        self._ticks.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        return self._ticks[-1] - self._ticks[0]


def compare(title: str, sides: Mapping[str, Side], options: Options, unit: str = "tokens") -> dict[str, list[Result]]:
    """The first side is ours. Each ratio is the median, over the turns, of our rate to that side's."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for _ in range(options.repeats):
        for name, side in sides.items():
            results[name].append(in_new_process(side, options))
    ours = next(iter(results.values()))
    width = max(map(len, sides))
    print(f"\n{title}\n{'':{width}}  {unit + '/s':>14}  {'ours is (range)':>22}  {'peak memory':>11}")
    for name, turns in results.items():
        ratios = [a.work / a.seconds / (b.work / b.seconds) for a, b in zip(ours, turns, strict=True)]
        ratio = (
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if turns is not ours else ""
        )
        rate = statistics.median(turn.work / turn.seconds for turn in turns)
        memory = statistics.median(turn.peak_memory for turn in turns) / 1e6
        print(f"{name:{width}}  {rate:14,.0f}  {ratio:>22}  {memory:8,.0f} MB", flush=True)
    return results


def in_new_process(side: Side, options: Options) -> Result:
    """So that no turn inherits another's memory or warm tokenizer."""
    folder = Path(tempfile.mkdtemp(dir=options.scratch))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(_measured, side, folder, options.device).result()
    shutil.rmtree(folder, ignore_errors=True)
    return result


def _measured(side: Side, folder: Path, device: str) -> Result:
    os.environ["LIGHTNING_LLM_CACHE"] = str(folder / "cache")
    with (folder / "output").open("w") as output, redirect_stdout(output), redirect_stderr(output):
        result = side(folder)
    if device == "cuda":
        import torch

        return replace(result, peak_memory=torch.cuda.max_memory_allocated())
    return replace(result, peak_memory=_peak_resident_memory())


def _peak_resident_memory() -> int:
    # On Linux getrusage starts from the parent's peak, so the process's own record comes first.
    status = Path("/proc/self/status")
    if status.exists():
        return next(int(line.split()[1]) * 1024 for line in status.read_text().splitlines() if "VmHWM" in line)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
