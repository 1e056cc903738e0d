"""What `compat/bitsandbytes.py` relies on."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_llm.modeling.loading.quantization import library
from tests.harness.tiny import LLAMA

compat = library()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("shape", [(48, 16), (7, 33), (96, 256), (3, 32, 40)])
@pytest.mark.parametrize(("kind", "error", "size"), [("4bit", 0.12, 0.5), ("8bit", 0.01, 1)])
def test_a_quantised_weight_is_small_and_near_the_whole_one(kind, error, size, shape):
    torch.manual_seed(0)
    weight = compat.quantized(whole := torch.randn(shape), kind)
    assert weight.nbytes == pytest.approx(size * whole.numel(), abs=1)
    assert 0 < (compat.dequantized(weight, torch.float32) - whole).norm() < error * whole.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("kind", ["4bit", "8bit"])
def test_a_layer_is_a_linear_layer_with_rounded_weights_even_after_an_evaluation(kind, is_ours, device):
    torch.manual_seed(0)
    plain, inputs = nn.Linear(128, 64), torch.randn(5, 128) * torch.logspace(0, 2, 128)
    if is_ours:
        layer = compat.layer_with(compat.quantized(plain.weight, kind), plain.bias, plain)
    else:
        theirs = compat.bnb.nn
        layer = theirs.LinearNF4(128, 64) if kind == "4bit" else theirs.Linear8bitLt(128, 64, has_fp16_weights=False)
        layer.load_state_dict(plain.state_dict())
        layer.to("cpu").eval()(inputs)
        compat.adopt(layer)
    rounded = compat.dequantized(layer.weight, torch.float32).to(device)
    assert (rounded.cpu() - plain.weight).norm() < 0.12 * plain.weight.norm()
    model, inputs = nn.Sequential(layer).to(device).eval(), inputs.to(device)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs), inputs @ rounded.T + layer.bias, atol=1e-3, rtol=1e-3)
    (gradient,) = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs)
    torch.testing.assert_close(gradient, rounded.sum(0).expand(5, -1), atol=1e-3, rtol=1e-3)
    with torch.autocast(device, torch.bfloat16):
        assert model(inputs).dtype == torch.bfloat16


@pytest.mark.parametrize("device", DEVICES)
def test_a_group_chooses_the_bits_of_its_moments(device):
    weights = [nn.Parameter(torch.randn(128, 64, device=device)) for _ in range(2)]
    optimizer = compat.AdamW8bit([{"params": weights[:1]}, {"params": weights[1:], "optim_bits": 32}])
    sum(weights).sum().backward()
    optimizer.step()
    assert [optimizer.state[weight]["state2"].dtype for weight in weights] == [torch.uint8, torch.float32]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["lora=True", "quantize='4bit'"])
def test_no_kernel_is_fetched_from_the_hub(setting):
    """bitsandbytes asks for one as it is imported, but only on a CPU with bfloat16."""
    program = f"""
import kernels, sys
kernels.get_kernel = lambda *_, **__: sys.exit("A kernel was asked for.")
from lightning_llm import SFTModule
SFTModule(model_config={LLAMA}, {setting}).model
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
