"""The count behind `train/mfu`, against torch's own counter and against arithmetic on paper."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.flop_counter import FlopCounterMode

from lightning_llm.modeling.gpus import peak_flops
from lightning_llm.modeling.packed.flops import counting
from lightning_llm.modeling.packed.model import CausalLM

WIDTH, LAYERS = 32, 2


def counted(work):
    with counting() as count:
        work()
    return count.flops


@pytest.mark.parametrize(
    ("model_type", "lora"), [("llama", False), ("llama", True), ("mixtral", False), ("gpt2", False)]
)
def test_the_count_is_torchs_without_the_masked_scores_and_the_last_logits(model_type, lora, tiny, row):
    model, (ids, positions, _, lengths) = tiny(model_type), row([20])
    if lora:
        inject_adapter_in_model(LoraConfig(target_modules=["q_proj", "down_proj"]), model)
        model.get_input_embeddings().requires_grad_()
    causal = CausalLM(model)
    ours = counted(lambda: causal.loss((ids, positions, ids, lengths)))
    model.config._experts_implementation = "eager"
    with FlopCounterMode(display=False) as theirs:
        model(ids, logits_to_keep=19).logits.sum().backward()
    masked = LAYERS * 3 * 4 * WIDTH * (20 * 19 // 2)
    assert ours == pytest.approx(theirs.get_total_flops() - masked, rel=1e-3)


def test_a_window_and_a_shared_prompt_count_less(tiny, row, branching_row):
    def flops(window, *batch):
        causal = CausalLM(tiny("mistral", sliding_window=window), scoring=True)
        with torch.no_grad():
            return counted(lambda: causal.log_probs(*batch))

    assert flops(99, row([20])) - flops(5, row([20])) == LAYERS * 4 * WIDTH * (15 * 16 // 2)
    a_token = 2 * LAYERS * WIDTH * (2 * WIDTH + 2 * 16 + 3 * 48)
    pairs = 2 * (7 * 8 // 2) + 3
    assert flops(99, branching_row[0]) - flops(99, *branching_row) == 16 * a_token + LAYERS * 4 * WIDTH * pairs


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA H20", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_peak_is_known_by_the_whole_name_of_the_device(name, teraflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == (teraflops and teraflops * 1e12)
    assert peak_flops(torch.device("cpu")) is None
