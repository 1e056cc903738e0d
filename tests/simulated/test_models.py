"""Today's architectures on the simulated accelerator, and whether the simulation notices what it is there for."""

import copy
import sys
from functools import partial

import pytest
import torch
from transformers import BatchEncoding

from lightning_llm.modeling.generation.completions import Prompts, Sampler
from lightning_llm.modeling.generation.packed_decoding import PackedDecoder
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.transfer import on_host, send, send_ahead
from tests.harness.launch import succeed
from tests.modeling import conftest as models
from tests.simulated import device

pytestmark = pytest.mark.slow

# The kernel of each layer. gpt-oss has sinks, Gemma 4 has heads wider than 256, and Gemma 2 has a soft cap.
KERNELS = {
    "llama": ["torch_varlen"] * 2,
    "phi3": ["torch_varlen"] * 2,
    "qwen3_moe": ["torch_varlen"] * 2,
    "deepseek_v3": ["torch_varlen"] * 2,
    "gpt_oss": ["torch_flash"] * 2,
    "gemma4_text": ["torch_varlen", "torch_efficient"],
    "gemma2": [],
    "lfm2": ["torch_varlen"],
    "qwen3_5_text": ["torch_varlen"],
    "qwen3_next": ["torch_varlen"],
}


def simulated(check, *arguments):
    succeed(partial(check, *arguments), None)


def gradient(model, loss):
    return torch.cat([part.cpu().flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def check_step(model_type, kernels):
    there, model, row = device.install(), models.new_model(model_type, initializer_range=0.05), models.new_row()
    causal = CausalLM(copy.deepcopy(model).to(there))
    assert [k.__name__ for s in causal.route.shapes if (k := causal.route.kernels.get((s, torch.bfloat16)))] == kernels
    device.log.__init__()
    with torch.autocast(there.type, torch.bfloat16):
        total = causal.loss(row).total
    gradients = torch.autograd.grad(total, list(causal.model.parameters()))
    assert (device.log.waits, device.log.kernel_calls) == ([], 2 * len(kernels))
    # The delta rule is float32 by its definition, and so are some routers.
    wide = {each.where for each in device.log.products if each.dtype != torch.bfloat16 and each.smallest_side > 8}
    assert not wide or "qwen3_5" in model_type or "next" in model_type, wide
    expected = models.loss_of_each_alone(model, *row)
    torch.testing.assert_close(total.cpu(), expected, rtol=2e-3, atol=0)
    ours, theirs = torch.cat([part.cpu().flatten() for part in gradients]), gradient(model, expected)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = models.loss_of_each_alone(model, *row)
    # No further from float32 than the model's own bfloat16 pass is.
    assert (ours - theirs).norm() < 1.5 * (gradient(model, rounded) - theirs).norm() + 0.01 * theirs.norm()


@pytest.mark.parametrize("model_type", KERNELS)
def test_a_pass_takes_its_kernel_reads_nothing_and_gives_the_models_own_gradient(model_type):
    simulated(check_step, model_type, KERNELS[model_type])


def check_trained_rows():
    there = device.install()
    causal = CausalLM(models.with_trained_rows(models.new_model("qwen3")).to(there))
    device.log.__init__()
    causal.loss(models.new_row()).total.backward()
    assert device.log.waits == []


def test_trained_rows_of_tokens_cost_no_wait():
    simulated(check_trained_rows)


def check_older_torch():
    sys.modules["torch.nn.attention.varlen"] = None
    check_step("mistral", ["torch_flash"] * 2)


def test_a_torch_without_varlen_attn_still_takes_a_kernel():
    simulated(check_older_torch)


def check_sampling(model_type):
    there, model = device.install(), models.new_model(model_type)
    prompts, caches = [Prompts([torch.tensor([5, 9, 30]), torch.tensor([11])], 3)], []

    def sampler_of(model):
        return Sampler(CausalLM(model, scoring=True), Sampling(), range(3, 6), 90)

    expected, sampler = sampler_of(model).sample(prompts, 4, 40), sampler_of(model.to(there))
    assert len({len(ids) for ids in expected[0]}) > 3
    assert sampler.sample(prompts, 4, 40) == expected

    def note(_, __, output):
        cache = getattr(output, "cache", None) or getattr(output, "past_key_values", None)
        keys = cache.layers[-1].keys if cache else stores[-1]
        caches.append((keys.untyped_storage().data_ptr(), keys.dtype))

    stores, new_store = [], PackedDecoder._new_store
    PackedDecoder._new_store = lambda *arguments: stores.append(new_store(*arguments)) or stores[-1]

    sampler.stops = []
    device.log.__init__()
    with torch.autocast(there.type, torch.bfloat16), model.register_forward_hook(note):
        sampler.sample(prompts, 4, 32)
    assert len([wait for wait in device.log.waits if "generation/batching.py" in wait]) == 2
    # A model may read once while it takes in the prompts.
    assert len(device.log.waits) <= 4, device.log.waits
    assert set(caches[1:]) == {(caches[1][0], torch.bfloat16)}


@pytest.mark.parametrize("model_type", ["phi3", "mistral", "gpt_oss", "qwen3_5_text"])
def test_sampling_draws_the_cpus_tokens_into_one_half_precision_cache(model_type):
    simulated(check_sampling, model_type)


def check_rules():
    there, host = device.install(), torch.ones(4, 4)
    sent = send(host, there)
    assert device.log.waits == []
    with pytest.raises(AssertionError, match="on the host and on the device"):
        sent + host
    for wait in (sent.tolist, sent.nonzero, sent.sum().item, lambda: host.to(there), lambda: sent[sent > 0]):
        device.log.__init__()
        wait()
        assert device.log.waits
    with device.module.stream(device.Stream()):
        early = send(host, there)
    with pytest.raises(AssertionError, match="before its copy"):
        early + 1
    with torch.autocast(there.type, torch.bfloat16):
        sent @ sent
        torch._grouped_mm(sent, sent[None], send(torch.tensor([4], dtype=torch.int32), there))
    assert [product.dtype for product in device.log.products] == [torch.bfloat16, torch.float32]


def test_the_simulation_notices_a_wrong_device_a_wait_and_a_wide_product():
    simulated(check_rules)


def check_originals():
    there, host = device.install(), torch.arange(4)
    with torch.inference_mode():
        sent = send_ahead(batch := BatchEncoding({"input_ids": host}), there)["input_ids"]
        assert batch["input_ids"] is host
        assert (on_host(sent) is host, device.log.waits) == (True, [])
        sent[1:].add_(1)
        assert on_host(sent).tolist() == [0, 2, 3, 4]


def test_a_batch_that_is_changed_on_the_device_is_read_from_there():
    simulated(check_originals)
