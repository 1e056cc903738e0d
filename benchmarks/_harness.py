"""Running several sides in turn, each in a new process, and printing how they compare."""

import logging
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks._limit import product_rate
from benchmarks._models import CHAT_TOKENIZER

OURS = "lightning_llm"
"""The name of each of our sides starts with this."""
SAME_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
"""glibc then keeps freed memory, as it does by default in our CPU runs. Every side's process starts with it."""


@dataclass(frozen=True)
class Options:
    data: Path
    scratch: Path
    repeats: int
    device: str
    model: str
    _: KW_ONLY
    tokenizer: str = CHAT_TOKENIZER
    bf16: bool = False
    lora: bool = False
    checkpointing: bool = False
    batch_tokens: int = 1024
    records_a_step: int = 8


@dataclass(frozen=True)
class Result:
    """What one turn of one side did."""

    seconds: float
    work: float
    """Real tokens, or whatever else the sides are compared by."""
    check: Any = None
    """Something that all sides must agree on, such as a loss."""
    peak_memory: float = 0

    @property
    def rate(self) -> float:
        return self.work / self.seconds


Side = Callable[[Path], Result]
"""Gets an empty folder. It must be picklable: a module's function, or a `partial` of one."""
Results = dict[str, list[Result]]


class StepClock:
    """The time from the first `tick` to the last.

    On a CPU it leaves out the kernel's time. Nearly all of that goes into the first touch of memory, which a long run
    pays once, and whose price on a virtual machine varies tenfold from one process to the next.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._ticks: list[float] = []

    def tick(self, *_: object, **__: object) -> None:
        if self._device == "cuda":
            import torch

            torch.cuda.synchronize()
        self._ticks.append(time.perf_counter() - (os.times().system if self._device == "cpu" else 0))

    @property
    def ticks(self) -> int:
        return len(self._ticks)

    @property
    def seconds(self) -> float:
        return self._ticks[-1] - self._ticks[0]


def compare(title: str, sides: Mapping[str, Side], options: Options, unit: str = "tokens", flops: float = 0) -> Results:
    """Every side takes a turn, and then ours and the fastest peer take the rest. `flops` are the useful ones a unit.

    Each ratio is that of the first side's rate to another's in the same round of turns.
    """
    results: Results = {name: [] for name in sides}
    ours, peers = [name for name in sides if name.startswith(OURS)], [n for n in sides if not n.startswith(OURS)]
    running, limits = list(sides), []
    for _ in range(options.repeats):
        limits += [in_new_process(partial(_products, options.device), options).rate / flops] if flops else []
        for name in running:
            results[name].append(in_new_process(sides[name], options))
        running = ours + sorted(peers, key=lambda name: results[name][0].rate)[-1:]
    _print_table(title, results, unit, max(limits, default=0))
    if limits:
        print(f"The limit: {max(limits) * flops / 1e9:,.0f} GFLOP/s in matrix products, {max(limits):,.0f} {unit}/s")
    for name in ours if peers else ():
        print(f"{name} against the fastest peer, {running[-1]}: {speed_up(results[name], results[running[-1]])}")
    return results


def speed_up(ours: Sequence[Result], theirs: Sequence[Result]) -> str:
    return spread([own.rate / other.rate for own, other in zip(ours, theirs, strict=False)])


def spread(ratios: Sequence[float]) -> str:
    """The median, and the range if there are several."""
    median = f"{statistics.median(ratios):.2f}x"
    return f"{median} ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else median


def require_same(what: str, results: Results, tolerance: float = 1e-4) -> None:
    """Of the `check` of every turn. The tolerance is relative."""
    values = {name: [turn.check for turn in turns] for name, turns in results.items()}
    least, most = min(map(min, values.values())), max(map(max, values.values()))
    if not all(most - value <= tolerance * abs(most) for checks in values.values() for value in checks):
        raise SystemExit(f"{what} differs: {values}")
    print(f"{what}, on every side: {least:.6f} to {most:.6f}", flush=True)


def in_new_process(side: Side, options: Options, timeout: float | None = None, start_method: str = "spawn") -> Result:
    """So that no turn inherits another's memory or warm tokenizer. A side that fails raises a RuntimeError."""
    os.environ |= SAME_ALLOCATOR
    folder, context = Path(tempfile.mkdtemp(dir=options.scratch)), multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(theirs, side, folder, options.device))
    process.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise TimeoutError
        result = ours.recv()
        process.join(10)
    except EOFError:
        result = "The process died."
    finally:
        process.kill()
        process.join()
        shutil.rmtree(folder, ignore_errors=True)
    if isinstance(result, str):
        raise RuntimeError(result)
    return result


def _report(pipe: Any, side: Side, folder: Path, device: str) -> None:
    try:
        pipe.send(_measured(side, folder, device))
    except Exception:
        pipe.send(traceback.format_exc())


def _print_table(title: str, results: Results, unit: str, limit: float) -> None:
    ours, width = next(iter(results.values())), max(map(len, results))
    heading = f"{'':{width}}  turns  {unit + '/s':>16}  {'ours is (range)':>24}  peak memory"
    print(f"\n{title}\n{heading}{'  of the limit' if limit else ''}")
    for name, turns in results.items():
        ratio = "" if turns is ours else speed_up(ours, turns)
        rate = statistics.median(turn.rate for turn in turns)
        memory = statistics.median(turn.peak_memory for turn in turns) / 1e6
        share = f"  {rate / limit:12.0%}" if limit else ""
        print(f"{name:{width}}  {len(turns):5}  {rate:16,.1f}  {ratio:>24}  {memory:8,.0f} MB{share}", flush=True)


def _products(device: str, folder: Path) -> Result:
    return Result(1, product_rate(device))


def _measured(side: Side, folder: Path, device: str) -> Result:
    os.environ |= {"LIGHTNING_LLM_CACHE": str(folder / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    logging.disable(logging.INFO)
    if device == "cuda":
        import torch

        torch.set_float32_matmul_precision("high")
    with (folder / "output").open("w") as output, redirect_stdout(output), redirect_stderr(output):
        result = side(folder)
    if device == "cuda" and torch.cuda.is_initialized():
        return replace(result, peak_memory=torch.cuda.max_memory_allocated())
    return replace(result, peak_memory=_peak_resident_memory())


def _peak_resident_memory() -> int:
    # On Linux getrusage starts from the parent's peak, so the process's own record comes first.
    status = Path("/proc/self/status")
    if status.exists():
        return next(int(line.split()[1]) * 1024 for line in status.read_text().splitlines() if "VmHWM" in line)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
