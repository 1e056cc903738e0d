"""The arithmetic behind the published figures."""

import json
import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, ModernBertConfig, ModernBertForMaskedLM

from benchmarks import _harness, pretraining
from benchmarks._harness import OURS, Options, Result, compare, require_same
from benchmarks._limit import Flops
from benchmarks._models import TINY_LLAMA
from benchmarks.gpu.report import Report
from tests.harness.tiny import documents, ids_of, write_jsonl

LENGTH = 20


def counted_by_torch(model):
    """Eager attention computes every score. The rotary angles are a product too, of no size to speak of."""
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, LENGTH, dtype=torch.long))
    return counter.get_total_flops()


def test_useful_flops_are_torchs_count_without_the_masked_scores():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY_LLAMA))
    flops, masked = Flops(model), 2 * 4 * 64 * LENGTH * (LENGTH - 1) // 2
    assert flops.causal(LENGTH, LENGTH) == pytest.approx(counted_by_torch(model) - masked, rel=1e-3)
    assert flops.causal(LENGTH, 5) == flops.causal(8, 0) + flops.causal(LENGTH, 5, shared=8)


def test_a_masked_models_flops_leave_out_the_scores_beyond_its_window():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = ModernBertForMaskedLM(ModernBertConfig(**sizes, local_attention=8))
    beyond = sum(abs(query - key) > 4 for query in range(LENGTH) for key in range(LENGTH))
    assert Flops(model).masked(LENGTH, LENGTH) == pytest.approx(counted_by_torch(model) - 4 * 32 * beyond, rel=1e-4)


def test_we_are_compared_with_the_fastest_peer_turn_by_turn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_harness, "in_new_process", lambda side, _: side())
    seconds = {OURS: [1, 2, 1], "slow": [9], "fast": [2, 3, 4]}
    sides = {name: partial(next, iter([Result(each, 100) for each in turns])) for name, turns in seconds.items()}
    compare("A title", sides, Options(tmp_path, tmp_path, 3, "cpu", "small"))
    assert "against the fastest peer, fast: 2.00x (1.50 to 4.00)" in capsys.readouterr().out


@pytest.mark.parametrize("loss", [2.001, 1.999, math.nan])
def test_a_side_with_another_loss_fails_the_benchmark(loss):
    with pytest.raises(SystemExit, match="The loss differs"):
        require_same("The loss", {OURS: [Result(1, 1, 2.0)], "peer": [Result(1, 1, 2.0), Result(1, 1, loss)]})


def allocator(folder):
    return Result(1, 1, os.environ.get("MALLOC_MMAP_MAX_"))


def test_every_side_starts_with_our_allocator(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    options = Options(tmp_path, tmp_path, 1, "cpu", "small")
    assert _harness.in_new_process(allocator, options, 60, "fork").check == "0"


def test_the_gpu_report_is_on_disk_after_each_result(tmp_path):
    report, path = Report(tmp_path / "report.json", minutes=1), tmp_path / "report.json"

    def statuses(seconds=None):
        return {name: entry["status"] for name, entry in json.loads(path.read_text())["checks"].items()}

    report.run("first", 30, lambda seconds: {"seen": statuses()})
    report.run("second", 30, lambda seconds: 1 / 0)
    report.run("third", 1, statuses)
    assert report.checks["first"]["seen"] == {"first": "not finished"}
    assert statuses() == {"first": "passed", "second": "failed", "third": "out of time"}


@pytest.mark.acceptance
def test_the_gpu_check_passes_at_a_tiny_size(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", f"--output={tmp_path / 'report.json'}", "--minutes=20"]
    subprocess.run(command, check=True, timeout=1500)
    summary = json.loads((tmp_path / "report.json").read_text())["summary"]
    assert {task for task in summary if summary[task]["times_the_peer"]} == {"pretraining", "sft", "dpo", "grpo"}


def test_both_sides_of_pretraining_get_full_blocks_from_short_documents(tmp_path):
    texts = documents(60)
    write_jsonl(tmp_path / "text/en/a.jsonl", texts)
    options = Options(tmp_path, tmp_path, 1, "cpu", "tiny", tokenizer="bytes")
    blocks = pretraining.blocks_of(options, pretraining.Size(64, 4, 2))
    assert blocks.shape == (8, 64)
    assert blocks.flatten().tolist() == [token for text in texts for token in ids_of(text)][: 8 * 64]
