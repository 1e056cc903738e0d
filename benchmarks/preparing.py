"""How `prepare` scales: from one core to all, in one command and as the tasks of an array."""

import multiprocessing
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks._harness import OURS, Options, Result, compare, speed_up
from benchmarks._models import TOKENIZER
from benchmarks.cleaning import size_of, write_corpus

COPIES_A_CORE = 16


def main(options: Options) -> None:
    cores = sorted(os.sched_getaffinity(0))
    corpus = write_corpus(options.data, options.scratch / "corpus", COPIES_A_CORE * len(cores))
    sides = {
        f"{OURS}, one core": partial(prepare, corpus, [cores[:1]]),
        f"{OURS}, {len(cores)} processes": partial(prepare, corpus, [cores]),
        f"{OURS}, {len(cores)} tasks": partial(prepare, corpus, [[core] for core in cores]),
    }
    alone, processes, tasks = compare(f"prepare, {size_of(corpus)}", sides, options).values()
    print(f"On {len(cores)} cores: {speed_up(processes, alone)} as processes, {speed_up(tasks, alone)} as tasks")


def prepare(corpus: Path, cores_of_tasks: list[list[int]], folder: Path) -> Result:
    """The tasks share an empty cache, and start once the libraries are imported."""
    from transformers import AutoTokenizer

    from lightning_llm import PretrainDataModule

    data = PretrainDataModule(corpus, tokenizer=AutoTokenizer.from_pretrained(TOKENIZER))
    context = multiprocessing.get_context("fork")
    tokens, parts = context.Value("q"), len(cores_of_tasks)
    tasks = [context.Process(target=_task, args=(data, *own, parts, tokens)) for own in enumerate(cores_of_tasks)]
    began = time.perf_counter()
    for task in tasks:
        task.start()
    for task in tasks:
        task.join()
    if any(task.exitcode for task in tasks):
        raise RuntimeError("A task failed.")
    return Result(time.perf_counter() - began, tokens.value)


def _task(data: Any, part: int, cores: list[int], parts: int, tokens: Any) -> None:
    from lightning_llm.data.cache.warming import warm_cache

    os.sched_setaffinity(0, cores)
    warmed = warm_cache(data.data_pipeline.stream().corpus, part, parts, len(cores))
    with tokens.get_lock():
        tokens.value += warmed.stats.tokens
