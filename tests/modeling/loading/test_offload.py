"""Weights on disk are those that would have been in memory."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lightning_llm.errors import UserError
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.loading.offload import offloaded
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.packed.probe import probe
from lightning_llm.runtime.strategies.folder import write_tensors
from tests.harness.tiny import LLAMA, check_same_weights
from tests.tasks.chats import BYTES, MIXTRAL, new_model, saved_model

WIDE = {"hidden_size": 256, "intermediate_size": 256}


def mapped_megabytes():
    return sum(map(int, re.findall(r"Rss(?:File|Shmem):\s*(\d+)", Path("/proc/self/status").read_text()))) / 1024


@pytest.mark.parametrize("source", ["config", "float32", "bfloat16"])
def test_a_model_is_built_and_saved_exactly_as_in_memory(tmp_path, source):
    origin = ModelSource(model_config=MIXTRAL | WIDE)
    if source != "config":
        new_model(MIXTRAL | WIDE).to(getattr(torch, source)).save_pretrained(tmp_path / "base")
        origin = ModelSource(str(tmp_path / "base"))
    origin.build(AutoModelForCausalLM, BYTES).save_pretrained(tmp_path / "plain")
    with offloaded(tmp_path / "scratch"):
        model = origin.build(AutoModelForCausalLM, BYTES)
        model.save_pretrained(tmp_path / "offloaded")
    assert all(weight.untyped_storage().filename for weight in model.parameters() if weight.numel() >= 256 * 256)
    assert not list((tmp_path / "scratch").iterdir())
    check_same_weights(*(load_file(tmp_path / name / "model.safetensors") for name in ("offloaded", "plain")), 0)


def test_frozen_weights_leave_memory_as_a_checkpoint_takes_them(tmp_path):
    with offloaded(tmp_path):
        weights = [torch.full((2**20,), float(number)) for number in range(16)]
    before = mapped_megabytes()
    write_tensors(weights, tmp_path / "weights.pt", weights)
    assert mapped_megabytes() - before < 16
    assert [float(weight.mean()) for weight in torch.load(tmp_path / "weights.pt")] == list(range(16))


def test_a_disk_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file, which cannot be written"), offloaded(tmp_path / "file"):
        torch.zeros(2**20)


@pytest.mark.parametrize("config", [LLAMA, MIXTRAL, pytest.param(None, marks=pytest.mark.acceptance)])
def test_the_stand_in_of_a_sharded_model_has_one_layers_weights_and_takes_the_same_route(tmp_path, config):
    name = saved_model(tmp_path, config | {"num_hidden_layers": 4}) if config else "HuggingFaceTB/SmolLM2-135M"
    model = ModelSource(name).build(AutoModelForCausalLM, None)
    stand_in = lockstep._stand_in(model, torch.device("cpu"))
    first, *others = model.model.layers
    assert stand_in.num_parameters() == model.num_parameters() - len(others) * sum(
        w.numel() for w in first.parameters()
    )
    assert probe(stand_in, sharing=True) == probe(model, sharing=True)
    assert probe(stand_in).packed
