"""Which products a pass makes, and in which dtype."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from lightning_llm.modeling.loading.pretrained import load_model
from lightning_llm.modeling.packed.chunked_loss import LogitTransform
from lightning_llm.modeling.packed.chunked_loss_compiled import CompiledLoss, compiled_kernel
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.precision import with_right_products

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Operations(TorchDispatchMode):
    """The dtype of the first argument of each operation whose name has `word`, and whether cuDNN might attend."""

    def __init__(self, word):
        super().__init__()
        self.word, self.dtypes, self.cudnn = word, [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.word in function.__name__:
            self.dtypes.append(args[0].dtype)
            self.cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts_follow_autocast(model_type, checkpointing, device, tiny, row):
    model = tiny(model_type).to(device)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    causal = CausalLM(model)
    with Operations("grouped_mm") as seen:
        with torch.autocast(device, torch.bfloat16):
            total = causal.loss(row()).total
        total.backward()
    assert set(seen.dtypes) == {torch.bfloat16}
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}


def test_positions_never_enter_a_product_that_tf32_would_round():
    frequencies, positions = torch.rand(1, 4, 1), torch.arange(5000.0)[None, None]
    with Operations("mm") as seen:
        angles = with_right_products(lambda: frequencies @ positions)
    assert seen.dtypes == []
    assert angles.equal(frequencies @ positions)


def test_cudnn_gets_no_attention_to_plan_for_each_length(tiny, row):
    causal = CausalLM(tiny("llama"))
    with Operations("scaled_dot_product") as seen:
        causal.loss(row())
    assert seen.cudnn == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_loaded_model_takes_no_kernels_from_the_hub(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert not load_model(AutoModelForCausalLM, str(tmp_path), None, None, {}).use_kernels


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 2.0)])
def test_the_compiled_head_gives_autograds_results_for_any_number_of_rows(transform, device):
    torch.manual_seed(0)
    head, counters = torch.nn.Linear(16, 777).to(device), torch._dynamo.utils.counters
    assert compiled_kernel(torch.device(device, 0) if device == "cuda" else torch.device(device)) is not None
    graphs = []
    for rows in (70, 53, 131):
        hidden = torch.randn(rows, 16, device=device).bfloat16().float().requires_grad_()
        targets, weights = torch.randint(777, (rows,), device=device), torch.rand(rows, device=device)
        logits = transform(head(hidden))
        expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
        sweep = CompiledLoss(hidden.detach().bfloat16(), head, transform, [True] * 3, 48, True)
        torch.testing.assert_close(sweep.run(targets, weights), expected, atol=0.02, rtol=0)
        theirs = torch.autograd.grad(-expected @ weights, [hidden, head.weight, head.bias])
        for ours, right in zip(sweep.gradients, theirs, strict=True):
            assert (ours * sweep.factor - right).norm() < 0.01 * right.norm()
        sweep = CompiledLoss(hidden.detach().bfloat16(), head, transform, [False] * 3, 48, True)
        sweep.run(logits.argmax(1))
        assert sweep.correct > 0.9 * rows
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1]
    with torch.inference_mode():
        alone = CompiledLoss(hidden[:1].bfloat16(), head, transform, [False] * 3, None).run(targets[:1])
    torch.testing.assert_close(alone, expected[:1], atol=0.02, rtol=0)
