"""Memory, from a file to its batches, follows the window and the longest record but not the corpus."""

import json
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

# The peak is reset after the imports and a tiny run, and reported above the memory that is in use then.
READ = """
import json, re, sys, time
from pathlib import Path
import lightning_llm

def memory(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

kind, settings = getattr(lightning_llm, sys.argv[1]), json.loads(sys.argv[2])
kind("demo://chat" if "SFT" in sys.argv[1] else "demo://text", **settings).preview()
for path in sys.argv[3:]:
    Path("/proc/self/clear_refs").write_text("5")
    at_rest, start = memory("VmRSS"), time.process_time()
    report = kind(path, **settings).report()
    print(json.dumps([report, memory("VmHWM") - at_rest, time.process_time() - start]))
"""
SENTENCE = "It was the best of times, it was the worst, 1859. "


def prepared(kind, paths, **settings):
    """For each file, in one new process: its report, and the memory that it took in MB. The files are removed."""
    command = [sys.executable, "-c", READ, kind, json.dumps({"tokenizer": "bytes"} | settings), *paths]
    results = [json.loads(line) for line in subprocess.check_output(command, timeout=1100).splitlines()]
    for path, (_, peak, seconds) in zip(paths, results, strict=True):
        print(f"{kind} {settings}: {path.stat().st_size / 1e6:.0f} MB in {seconds:.1f} s of CPU, {peak:.0f} MB more")
        path.unlink()
    return [(report, peak) for report, peak, _ in results]


def write_array(path, records):
    with path.open("w") as file:
        file.writelines(f'{"," if n else "["}{{"text": "{n:09} {SENTENCE * 19}{"." * 27}"}}\n' for n in range(records))
        file.write("]")
    return path


def test_a_json_array_of_a_gigabyte_takes_the_memory_of_one_of_a_tenth(tmp_path):
    paths = [write_array(tmp_path / f"{records}.json", records) for records in (100_000, 1_000_000)]
    (_, small), (report, large) = prepared("PretrainDataModule", paths, window_size="32MB")
    assert (report["records_kept"], report["tokens"]) == (1_000_000, 988_000_000)
    assert large < max(1.5 * small, 300)


@pytest.mark.parametrize(
    ("kind", "field", "settings"),
    [
        ("PretrainDataModule", "text", {}),
        ("MLMDataModule", "text", {"mask_token": "<mask>", "dedup": False}),
        ("MLMDataModule", "text", {"mask_token": "<mask>", "dedup": False, "whole_word_mask": True}),
        ("SFTDataModule", "answer", {}),
    ],
    ids=["pretraining", "masked", "whole words", "sft"],
)
def test_a_document_of_fifty_megabytes_is_prepared_in_bounded_memory(tmp_path, kind, field, settings):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q", field: SENTENCE * 1_000_000}))
    ((report, peak),) = prepared(kind, [path], **settings)
    # One gets an EOS, one loses its last space, and one is cut at max_length.
    assert (
        report["tokens"] == {"PretrainDataModule": 50_000_001, "MLMDataModule": 49_999_999, "SFTDataModule": 1024}[kind]
    )
    assert peak < 1500
