import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.acceptance, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

READ = """
import re, sys, time
from pathlib import Path
from lightning_llm.data.formats import ReadOptions, open_reader

start = time.perf_counter()
reader = open_reader(Path(sys.argv[1]), sys.argv[1], ReadOptions(separator=2))
size = sum(len(record.value) for record in reader.records())
print(size, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1], time.perf_counter() - start)
"""


def read_in_a_new_process(path):
    """The summed length of the records, and the peak memory in MB. The file is removed."""
    size, peak, seconds = subprocess.check_output([sys.executable, "-c", READ, path]).split()
    print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB in {float(seconds):.1f} s, peak {int(peak) / 1e3:.0f} MB")
    path.unlink()
    return int(size), int(peak) / 1e3


@pytest.mark.parametrize(("name", "start", "gap", "end"), [("a.json", "[", ",", "]"), ("a.jsonl", "", "\n", "")])
def test_a_gigabyte_of_json_streams(tmp_path, name, start, gap, end):
    record = json.dumps({"text": "Words of a line.\n" * 55})
    with (tmp_path / name).open("w") as file:
        file.write(start + record)
        file.writelines([(gap + record) * 1000] * 1000)
        file.write(end)
    records, peak = read_in_a_new_process(tmp_path / name)
    assert records == 1_000_001
    assert peak < 150


def test_a_flat_pickle_streams(tmp_path):
    batch = pickle.dumps(np.random.default_rng(0).integers(0, 8000, 1000).tolist(), 2)
    with (tmp_path / "a.pkl").open("wb") as file:
        file.writelines([batch[:5], *[batch[5:-1]] * 100_000, pickle.STOP])
    ids, peak = read_in_a_new_process(tmp_path / "a.pkl")
    assert ids == 100_000_000
    assert peak < 150


def test_a_document_of_fifty_megabytes_is_one_record(tmp_path):
    (tmp_path / "a.txt").write_text(("word " * 9 + "end.\n") * 1_000_000)
    characters, peak = read_in_a_new_process(tmp_path / "a.txt")
    assert characters == 50_000_000
    assert peak < 300
