import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile

from lightning_llm.modeling.packed.chunked_loss import LogitTransform
from lightning_llm.modeling.packed.head import fused_cross_entropy, fused_log_probs

PLAIN = LogitTransform()


def problem(rows=23, vocabulary=50, bias=True):
    torch.manual_seed(0)
    return torch.randn(rows, 16, requires_grad=True), nn.Linear(16, vocabulary, bias), torch.randint(50, (rows,))


@pytest.mark.parametrize("chunk", [1, 7, 100])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (2.0, 0.8)])
def test_any_chunk_size_gives_the_plain_loss_gradients_and_hits(chunk, scale, cap):
    hidden, head, targets = problem()
    targets[:5] = head(hidden)[:5].argmax(1)
    logits = cap * torch.tanh(head(hidden) * scale / cap) if cap else head(hidden) * scale
    expected = functional.cross_entropy(logits, targets, reduction="sum")
    total, _, _, correct, *_ = fused_cross_entropy(hidden, head, targets, LogitTransform(scale, cap), True, chunk)
    inputs = (hidden, *head.parameters())
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(torch.autograd.grad(total * 0.37, inputs), torch.autograd.grad(expected * 0.37, inputs))
    assert correct == (logits.argmax(1) == targets).sum()


@pytest.mark.parametrize("offset", [0, -100])
def test_a_vocabulary_of_many_tiles_gives_the_loss_gradients_and_hits_of_double_precision(offset):
    hidden, head, _ = problem(rows=600, vocabulary=5003)
    head.bias.data += offset
    hidden.data *= torch.linspace(0.1, 8, len(hidden))[:, None]
    logits = functional.linear(hidden.double(), head.weight.double(), head.bias.double())
    targets = logits.argmax(1).where(torch.rand(len(hidden)) < 0.5, torch.randint(5003, (len(hidden),)))
    targets[0] = 5002
    expected, inputs = functional.cross_entropy(logits, targets, reduction="sum"), (hidden, *head.parameters())
    total, _, _, correct, *_ = fused_cross_entropy(hidden, head, targets, PLAIN, True)
    torch.testing.assert_close(total, expected.float())
    assert correct == (logits.argmax(1) == targets).sum()
    for found, wanted in zip(torch.autograd.grad(total, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert (found - wanted).norm() < 1e-5 * wanted.norm()


def test_of_equal_logits_the_first_is_the_prediction():
    hidden, head, _ = problem(rows=3, vocabulary=5000, bias=False)
    assert fused_cross_entropy(hidden * 0, head, torch.tensor([0, 1, 4096]), PLAIN, True).correct == 1


def test_a_target_of_vanishing_probability_has_a_finite_loss():
    hidden, head, targets = problem()
    expected = functional.cross_entropy(head(hidden * 1000), targets, reduction="sum")
    torch.testing.assert_close(fused_cross_entropy(hidden * 1000, head, targets, PLAIN)[0], expected)


@pytest.mark.parametrize(("learning", "frozen", "products"), [(True, False, 3), (True, True, 2), (False, False, 1)])
def test_only_the_needed_products_are_computed(learning, frozen, products):
    hidden, head, targets = problem(bias=False)
    head.requires_grad_(not frozen)
    with profile() as recorded, torch.set_grad_enabled(learning):
        total = fused_cross_entropy(hidden, head, targets, PLAIN).total
        if learning:
            total.backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in recorded.events()) == products
    assert (head.weight.grad is not None) == (learning and not frozen)


def test_no_tensor_holds_all_the_logits():
    hidden, head, targets = problem(rows=1000, vocabulary=500)
    with profile(profile_memory=True) as recorded:
        fused_cross_entropy(hidden, head, targets, PLAIN, chunk=50)[0].backward()
    assert max(event.self_cpu_memory_usage for event in recorded.events()) == 50 * 500 * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_autocast_keeps_the_small_gradients_of_rare_tokens(dtype, tolerance, device):
    hidden, head, targets = (part.to(device) for part in problem(rows=8, vocabulary=2000))
    head.bias.data[1000:] = -8  # Probabilities near 3e-7, which float16 holds to two or three bits.
    expected = torch.autograd.grad(functional.cross_entropy(head(hidden), targets, reduction="sum"), head.weight)[0]
    with torch.autocast(device, dtype):
        total = fused_cross_entropy(hidden, head, targets, PLAIN).total
    found = torch.autograd.grad(total * 2**16, head.weight)[0] / 2**16
    assert total.dtype == torch.float32
    assert (found - expected)[1000:].norm() < tolerance * expected[1000:].norm()


def test_float16_sums_of_large_states_do_not_overflow():
    _, head, _ = problem()
    hidden = torch.full((256, 16), 500.0)
    targets = head(hidden).argmin(1)
    with torch.autocast("cpu", torch.float16):
        total = fused_cross_entropy(hidden, head, targets, PLAIN).total
    found = torch.autograd.grad(total, head.weight)[0]
    torch.testing.assert_close(found[targets[0]], torch.full((16,), -256 * 500.0), rtol=2e-3, atol=0)


def test_a_second_backward_pass_is_refused():
    total = fused_cross_entropy(*problem(), PLAIN).total
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        total.backward()


@pytest.mark.parametrize("size", [0.0, 1e-6, 300.0])
def test_known_slopes_and_a_temperature_give_the_plain_log_probs_and_gradients(size):
    hidden, head, targets = problem()
    slopes, inputs = size * torch.randn(len(targets)), (hidden, *head.parameters())
    expected = -functional.cross_entropy(0.8 * torch.tanh(head(hidden) * 2 / 0.8) / 0.6, targets, reduction="none")
    found = fused_log_probs(hidden, head, targets, LogitTransform(2.0, 0.8).at(0.6), chunk=7, slopes=slopes)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(values, inputs, -0.37 * slopes) for values in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5 * size, rtol=1e-5)


@pytest.mark.parametrize("vocabulary", [50, 1300])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("slope_dtype", [None, torch.float32, torch.float64])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-7)])
def test_weighted_tiles_give_the_plain_log_probs_and_gradients(
    monkeypatch, vocabulary, threads, slope_dtype, dtype, tolerance
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    hidden, head, targets = (part.to(dtype) if n < 2 else part for n, part in enumerate(problem(vocabulary=vocabulary)))
    slopes, inputs = torch.randn(len(targets)).index_fill(0, torch.tensor(2), 0), (hidden, *head.parameters())
    expected = -functional.cross_entropy(head(hidden) * 2 / 0.6, targets, reduction="none")
    known = slope_dtype and slopes.to(slope_dtype)
    found = fused_log_probs(hidden, head, targets, LogitTransform(2.0).at(0.6), chunk=7, slopes=known)
    torch.testing.assert_close(found.to(dtype), expected)
    gradients = (torch.autograd.grad((values * slopes).sum(), inputs) for values in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < max(tolerance, 1e-6 * (slope_dtype == torch.float32)) * theirs.norm()


@pytest.mark.parametrize("token", [0, 599])
@pytest.mark.parametrize("bias", [40.0, 1e4, -1e9, -torch.inf, torch.inf, torch.nan])
def test_an_extreme_logit_gives_what_the_plain_loss_gives(bias, token):
    hidden, head, targets = problem(vocabulary=600)
    head.bias.data[token], targets[0] = bias, 0
    expected, inputs = functional.cross_entropy(head(hidden), targets, reduction="sum"), (hidden, *head.parameters())
    total, _, _, correct, *_ = fused_cross_entropy(hidden, head, targets, PLAIN, True)
    torch.testing.assert_close(total, expected, equal_nan=True)
    assert correct == (head(hidden).argmax(1) == targets).sum()
    if expected.isfinite():
        torch.testing.assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(expected, inputs))


def test_no_rows_give_no_loss_and_gradients_of_zero():
    hidden, head, targets = problem(rows=0)
    total, _, _, correct, *_ = fused_cross_entropy(hidden, head, targets, PLAIN, True)
    assert total == correct == 0
    assert not torch.autograd.grad(total, head.weight)[0].any()
