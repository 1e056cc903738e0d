import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_llm import ASRDataset
from tests.audio.clips import RATE, write_audio

LINES = 1_000_000


# A mapping with no file behind it. The mapped cache is left out: its pages count as dirty until they reach the disk.
ANONYMOUS = re.compile(r"^\S+ rw-p \S+ 00:00 0 .*?^Private_Dirty: +(\d+)", re.MULTILINE | re.DOTALL)


def private_memory(batch):
    """In a worker: the batch's size, and the megabytes that this process has written to and shares with no other."""
    return len(batch["mel"]), sum(map(int, ANONYMOUS.findall(Path("/proc/self/smaps").read_text()))) / 1000


def rebuild_interned_strings(worker):
    """pathlib interns its parts, so Python would rebuild that table, of some 10 MB, at some moment of any epoch."""
    for number in range(500_000):
        sys.intern(f"part{number}")


def print_epoch(manifest):
    # One rank of eight draws its batches from all over the manifest, in an eighth of the time.
    dataset = ASRDataset(manifest, world_size=8, batch_frames=4000, window_size="4GB")
    # Else a full collection copies the objects of torch and transformers at some moment, whatever the data.
    gc.freeze()
    worker = {"num_workers": 1, "worker_init_fn": rebuild_interned_strings, "collate_fn": private_memory}
    print(json.dumps(list(DataLoader(dataset, batch_size=None, **worker))))


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's account of memory")
def test_a_workers_private_memory_stays_flat_over_a_manifest_of_a_million_lines(tmp_path):
    write_audio(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 101 * RATE))
    with (tmp_path / "manifest.jsonl").open("w") as file:
        for n in range(LINES):
            file.write(f'{{"audio": "long.wav", "offset": {n / 1e4}, "duration": 0.{12 + n % 9}, "text": "{n}"}}\n')
    # In another process: a page that this one frees after the fork would pass into the worker's account.
    prepare = "import sys, lightning_llm; lightning_llm.ASRDataset(sys.argv[1], batch_frames=4000, window_size='4GB')"
    subprocess.run([sys.executable, "-c", prepare, tmp_path / "manifest.jsonl"], check=True)
    # And in a new one: a worker that is forked from this process would write into the holes that other tests left.
    read = "import sys; from tests.audio.test_memory import print_epoch; print_epoch(sys.argv[1])"
    epoch = subprocess.check_output([sys.executable, "-c", read, tmp_path / "manifest.jsonl"], timeout=900)
    clips, memory = np.array(json.loads(epoch)).T
    tenths = [float(np.median(part)) for part in np.array_split(memory, 10)]
    print(f"{clips.sum():,.0f} clips; private MB in each tenth of the epoch: {[round(size) for size in tenths]}")
    assert clips.sum() == pytest.approx(LINES / 8, rel=0.03)
    assert max(tenths) - min(tenths) < 10
    # A Python object for each line would take more than this by itself.
    assert 0 < max(tenths) < 150
