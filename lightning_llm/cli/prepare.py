"""`lightning-llm prepare`."""

import os
from collections.abc import Sequence
from typing import Any

from lightning_llm.cli.config import DataConfig
from lightning_llm.data.cache.warming import warm_cache
from lightning_llm.data.stats import describe
from lightning_llm.errors import UserError, require_positive


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    part, parts = _place_in_slurm_array()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    options: dict[str, dict[str, Any]] = {
        "processes": {"type": int, "default": cores, "help": "How many shards to prepare at once."},
        "parts": {"type": int, "default": parts, "help": "How many machines share the work and the cache."},
        "part": {"type": int, "default": part, "help": "This machine's part, from 0. A SLURM array sets both."},
    }
    config = DataConfig(command, summary, arguments, **options)
    part, parts, processes = config.config.part, config.config.parts, config.config.processes
    require_positive(parts=parts, processes=processes)
    if not 0 <= part < parts:
        raise UserError(f"part is {part}, but of {parts} parts it must be 0 to {parts - 1}.")
    for split, corpus in config.data().data_pipeline.corpora():
        warmed = warm_cache(corpus, part, parts, processes)
        drops = f"; left out: {describe(warmed.stats.dropped)}" if warmed.stats.dropped else ""
        print(
            f"{split}: {warmed.shards} of {warmed.wanted} shards ready, {warmed.stats.records_kept:,} records{drops}."
        )
        if warmed.shards < warmed.wanted:
            print("The cache is full. A run prepares the rest as it goes; to prepare it now, raise cache_limit.")
            return


def _place_in_slurm_array() -> tuple[int, int]:
    task, first, step, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", default))
        for name, default in (("ID", 0), ("MIN", 0), ("STEP", 1), ("COUNT", 1))
    )
    if int(os.environ.get("SLURM_ARRAY_TASK_MAX", task)) > first + step * (count - 1):
        # An array such as 2,5,6 tells no task its place, so each goes through all the work and shares it by locks.
        return 0, 1
    return (task - first) // step, count
