"""Deduplicating and planning one window of five million records."""

import time

import numpy as np

from benchmarks._harness import Options
from lightning_llm.data.dedup import Hashes, Ledger, Visit
from lightning_llm.data.planning.packing import Blocks, WholeRecords
from lightning_llm.data.planning.plan import plan_window

RECORDS = 5_000_000


def main(options: Options) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 1000, RECORDS)
    hashes = Hashes(rng.integers(2**63, size=RECORDS, dtype=np.uint64), np.zeros(RECORDS, np.uint32))
    jobs = {
        "deduplicate": lambda: Ledger(options.scratch, 0).keep([Visit(0, "", hashes)]),
        "plan blocks": lambda: plan_window(lengths, lengths - 1, Blocks(2048, 8192, None, True), 1024, 0),
        "plan whole records": lambda: plan_window(lengths, lengths - 1, WholeRecords(8192), 1024, 0),
    }
    print(f"\nA window of {RECORDS:,} records, {lengths.sum() / 1e9:.1f} billion tokens")
    for name, job in jobs.items():
        began = time.perf_counter()
        job()
        print(f"{name:20} {time.perf_counter() - began:.1f} s")
