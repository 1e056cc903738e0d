import platform
import resource
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_llm import PretrainModule
from tests.harness.tiny import LLAMA, trainer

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


@pytest.mark.parametrize("fails", [False, True])
def test_a_fit_reuses_a_freed_block_without_page_faults_and_gives_it_back_however_it_ends(tmp_path, fails):
    class Watched(PretrainModule):
        def on_train_batch_end(self, *_):
            self.faults, self.kept = faults_of_a_reused_block(), resident_megabytes()
            if fails:
                raise ZeroDivisionError

    module, ids = Watched(model_config=LLAMA), torch.arange(8)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        trainer(tmp_path, max_steps=1).fit(module, DataLoader([{"input_ids": ids, "labels": ids}]))
    assert module.faults < 10
    assert resident_megabytes() < module.kept - 100
