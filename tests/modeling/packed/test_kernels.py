import sys
from types import SimpleNamespace

import pytest
import torch

from lightning_llm.modeling.packed import kernels
from lightning_llm.modeling.packed.model import CausalLM, MaskedLM
from tests.modeling.packed import test_masked


def dense_attention(query, key, value, bounds, scale, window):
    """What both kernels document, with one mask over the row: queries are the last keys, and -1 is no limit."""
    cu_q, cu_k, max_q, max_k = bounds
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert query.dtype == key.dtype == value.dtype != torch.float32
    asks, holds = torch.arange(len(query)), torch.arange(len(key))
    asker, holder = torch.bucketize(asks, cu_q, right=True), torch.bucketize(holds, cu_k, right=True)
    back = (asks + (cu_k - cu_q)[asker])[:, None] - holds
    left, right = (len(key) if side == -1 else side for side in window)
    visible = (asker[:, None] == holder) & (back <= left) & (-back <= right)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[2] ** -0.5)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, value.float()).to(query.dtype)


def torch_new(query, key, value, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or query.shape == key.shape
    return dense_attention(query, key, value, (cu_q, cu_k, max_q, max_k), scale, window_size)


def torch_without_gqa(query, key, value, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    return torch_new(query, key, value, cu_q, cu_k, max_q, max_k, scale=scale, window_size=window_size)


def flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    window = (window_size[0], 0 if causal else window_size[1])
    return dense_attention(q, k, v, (cu_q, cu_k, max_q, max_k), softmax_scale, window)


@pytest.fixture
def offer(monkeypatch):
    """Puts stand-ins where the GPU kernels would be, and returns the list of row lengths that they are given."""

    def install(varlen_attn=None, flash_attn_varlen_func=None):
        rows = []

        def recorded(kernel):
            return lambda query, *rest: (kernel(query, *rest), rows.append(len(query)))[0]

        monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", SimpleNamespace(varlen_attn=varlen_attn))
        monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
        offered = [recorded(kernels.torch_varlen), recorded(kernels.flash_attn)]
        monkeypatch.setattr(kernels, "offered_kernels", lambda device: offered)
        return rows

    return install


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("stand_ins", [(torch_new, None), (torch_without_gqa, None), (None, flash)])
def test_kernels_get_the_arguments_that_they_document(model_type, stand_ins, offer, tiny, row, plain_loss):
    rows, model = offer(*stand_ins), tiny(model_type)
    causal = CausalLM(model)
    rows.clear()
    with torch.autocast("cpu", torch.float16):
        found = causal.loss(row()).total
    assert causal.fallback is None
    assert rows == [41, 41]
    torch.testing.assert_close(found, plain_loss(model, *row()), rtol=3e-4, atol=0)


@pytest.mark.parametrize("stand_ins", [(torch_new, None), (None, flash)])
def test_kernels_take_shared_prompts(stand_ins, offer, tiny, branching_row, plain_loss):
    rows, model = offer(*stand_ins), tiny("mistral")
    causal = CausalLM(model, scoring=True)
    rows.clear()
    whole, shared = branching_row
    with torch.autocast("cpu", torch.float16):
        found = -causal.log_probs(whole, shared).of_tokens.sum()
    assert causal.fallback is None
    assert rows == [sum(whole[3]) - sum(shared)] * 2
    torch.testing.assert_close(found, plain_loss(model, *whole), rtol=3e-4, atol=0)


@pytest.mark.parametrize("stand_ins", [(torch_new, None), (None, flash)])
def test_kernels_take_whole_and_local_bidirectional_attention(stand_ins, offer):
    model, packed = test_masked.new_model("modernbert"), test_masked.row(*test_masked.sequences())
    expected = MaskedLM(model).loss(packed).total
    rows = offer(*stand_ins)
    masked = MaskedLM(model)
    rows.clear()
    with torch.autocast("cpu", torch.bfloat16):
        found = masked.loss(packed).total
    assert rows == [sum(test_masked.LENGTHS)] * 2
    torch.testing.assert_close(found, expected, atol=0, rtol=2e-3)


@pytest.mark.parametrize("ignored", [{"scale": None}, {"window_size": (-1, 0)}])
def test_a_kernel_that_ignores_an_argument_is_not_used(ignored, offer, tiny, row):
    rows = offer(lambda *args, **options: torch_new(*args, **options | ignored))
    causal = CausalLM(tiny("mistral"))
    rows.clear()
    with torch.autocast("cpu", torch.float16):
        causal.loss(row())
    assert "no variable-length kernel" in causal.fallback
    assert not rows


@pytest.mark.parametrize(
    ("model_type", "changes", "autocast"),
    [("llama", {}, False), ("llama", {"attention_dropout": 0.1}, True), ("gemma2", {}, True), ("gpt_oss", {}, True)],
)
def test_float32_dropout_caps_and_sinks_bypass_a_kernel_that_lacks_them(
    model_type, changes, autocast, offer, tiny, row
):
    rows = offer(torch_new)
    causal = CausalLM(tiny(model_type, **changes))
    rows.clear()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert causal.loss(row()).total.isfinite()
    assert not rows


@pytest.mark.cuda
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt2", "deepseek_v3", "lfm2", "qwen3_5_text"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.06), (torch.float16, 0.01)])
def test_a_gpu_gives_the_models_own_gradients(model_type, dtype, tolerance, tiny, row, plain_loss):
    model, batch = tiny(model_type).cuda(), row(device="cuda")
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        found = CausalLM(model).loss(batch).total
    ours, theirs = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
        for loss in (found, plain_loss(model, *batch))
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.fixture
def recent_gpu():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the flash kernels need Ampere or later")


@pytest.mark.cuda
@pytest.mark.usefixtures("recent_gpu")
@pytest.mark.parametrize("model_type", ["mistral", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_5_text"])
def test_every_layer_takes_a_kernel_that_matches_sdpa(model_type, tiny):
    route = CausalLM(tiny(model_type).cuda()).route
    assert route.shapes
    assert all((shape, dtype) in route.kernels for shape in route.shapes for dtype in kernels.HALF_DTYPES)
    assert (route.shapes[0]._replace(drops=True), torch.bfloat16) in route.kernels


@pytest.mark.cuda
@pytest.mark.usefixtures("recent_gpu")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "lfm2"])
def test_a_pass_never_waits_for_the_gpu(model_type, tiny, row):
    causal = CausalLM(tiny(model_type).cuda())
    # The first pass compiles the head.
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                total = causal.loss(row([200, 31, 7])).total
            total.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()
