import platform
import resource
from pathlib import Path

import pytest
import torch

from lightning_llm.runtime.heap import keep_freed_memory, release_freed_memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")


def faults_of_a_reused_block():
    counts = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(2**25)
        counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return min(counts)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def test_a_freed_block_is_reused_without_page_faults_and_given_back_afterwards():
    keep_freed_memory()
    try:
        faults, kept = faults_of_a_reused_block(), resident_megabytes()
    finally:
        release_freed_memory()
    assert faults < 10
    assert resident_megabytes() < kept - 100
