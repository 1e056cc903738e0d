"""Deduplicating and planning one window of five million records."""

import time

import numpy as np

from benchmarks._harness import Options
from lightning_llm.data.cleaning.ledger import Ledger, Visit
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.planning.best_fit import WholeDocuments
from lightning_llm.data.planning.packing import WholeRecords
from lightning_llm.data.planning.plan import plan_window

RECORDS = 5_000_000


def main(options: Options) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 1000, RECORDS)
    hashes = Hashes(rng.integers(2**63, size=RECORDS, dtype=np.uint64), np.zeros(RECORDS, np.uint32))
    documents, records = WholeDocuments(2048, 8192, None, True), WholeRecords(8192)
    jobs = {
        "deduplicate": lambda: Ledger(options.scratch, 0).keep([Visit(0, "", hashes)]),
        "plan by best fit": lambda: plan_window(documents.pack(lengths, lengths - 1, 0), 1024, 0),
        "plan whole records": lambda: plan_window(records.pack(lengths, lengths - 1, 0), 1024, 0),
    }
    print(f"\nA window of {RECORDS:,} records, {lengths.sum() / 1e9:.1f} billion tokens")
    for name, job in jobs.items():
        began = time.perf_counter()
        job()
        print(f"{name:20} {time.perf_counter() - began:.1f} s")
