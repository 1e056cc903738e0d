import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import RwkvConfig, RwkvForCausalLM
from transformers.models.lfm2 import modeling_lfm2

from lightning_llm.modeling.packed.model import CausalLM
from tests.modeling.conftest import with_trained_rows

FAST = ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "mistral", "gpt_oss", "llama4_text", "phi", "cohere", "granite"]
FAST += ["qwen3_moe", "deepseek_v3", "gemma4_text", "lfm2", "jamba", "qwen3_5_text", "qwen3_next"]
PADDED = ["bloom"]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_step(model, found, expected):
    """Compares the means over targets, which is what an optimiser sees."""
    torch.testing.assert_close(found.total / found.targets, expected / found.targets, rtol=0, atol=1e-5)
    ours, theirs = gradients(model, found.total / found.targets), gradients(model, expected / found.targets)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("model_type", FAST)
def test_fast_path_gives_the_models_own_loss_and_gradients(model_type, tiny, row, plain_loss):
    model = tiny(model_type)
    causal = CausalLM(model)
    assert causal.fallback is None
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))


@pytest.mark.parametrize(
    "change", [{"sliding_window": 99}, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}]
)
def test_each_gemma_setting_changes_the_loss(change, tiny, row):
    usual, changed = (CausalLM(tiny("gemma2", **settings)).loss(row()).total for settings in ({}, change))
    assert abs(usual - changed) > 0.05


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss"])
def test_a_window_holds_across_blocks_of_a_long_sequence(model_type, tiny, row, plain_loss):
    model, batch = tiny(model_type), row([530, 3])
    assert_same_step(model, CausalLM(model).loss(batch), plain_loss(model, *batch))


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_keep_memory_linear_in_the_length(model_type, tiny, row):
    causal = CausalLM(tiny(model_type))

    def kept_bytes(length):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            assert causal.loss(row([length])).total.isfinite()
        return sum(sizes.values())

    assert kept_bytes(2048) < 4.1 * kept_bytes(512)


def test_mixers_are_told_the_boundaries_where_their_kernel_heeds_them(tiny, row, plain_loss, monkeypatch):
    convolve, shapes = modeling_lfm2.causal_conv1d_fn, []

    def as_causal_conv1d(states, *arguments, seq_idx=None, **options):
        shapes.append(tuple(states.shape[::2]))
        parts = [states] if seq_idx is None else states.split(seq_idx[0].bincount().tolist(), 2)
        return torch.cat([convolve(part, *arguments, **options) for part in parts], 2)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", as_causal_conv1d)
    model = tiny("lfm2")
    causal = CausalLM(model)
    shapes.clear()
    found = causal.loss(row())
    assert shapes == [(1, 41)]
    assert_same_step(model, found, plain_loss(model, *row()))


@pytest.mark.parametrize("silenced", [False, True])
def test_mixers_that_ignore_the_boundaries_get_padded_batches(silenced, tiny, monkeypatch):
    convolve = modeling_lfm2.causal_conv1d_fn
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", lambda *arguments, **_: convolve(*arguments))
    model = tiny("lfm2")
    if silenced:
        nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    route = CausalLM(model).route
    assert (route.packed, route.mixing) == (True, "batches")


def test_mixers_run_at_most_four_times_for_a_row(tiny, row, plain_loss):
    model, batch, calls = tiny("lfm2"), row([1, 2, 4, 8, 16, 32, 64, 128]), []
    causal = CausalLM(model)
    with model.model.layers[0].conv.out_proj.register_forward_hook(lambda *_: calls.append(1)):
        found = causal.loss(batch)
    assert 1 < len(calls) <= 4
    assert_same_step(model, found, plain_loss(model, *batch))


@pytest.mark.parametrize("model_type", PADDED)
def test_other_models_fall_back_with_the_same_loss(model_type, tiny, row, plain_loss):
    model = tiny(model_type)
    causal = CausalLM(model)
    assert "padded batches" in causal.fallback
    assert "\n" not in causal.fallback
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "jamba"])
def test_balancing_loss_is_the_models_own(model_type, checkpointing, tiny, row):
    model = tiny(model_type)
    ids, _, _, lengths = row()
    padded = pad_sequence(ids[0].split(lengths), batch_first=True)
    expected = model(padded, attention_mask=(padded > 0).long(), output_router_logits=True, use_cache=False).aux_loss
    theirs = gradients(model, expected)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    causal = CausalLM(model)
    found = causal.loss(row()).aux
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(model, found), theirs)
    assert causal.default_aux_coef == model.config.router_aux_loss_coef


def test_a_dense_model_has_no_balancing_loss(tiny, row):
    causal = CausalLM(tiny("llama"))
    assert causal.loss(row()).aux is None
    assert causal.default_aux_coef == 0


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "lfm2"])
def test_changing_a_document_leaves_its_neighbours_loss_unchanged(model_type, tiny, row):
    causal = CausalLM(tiny(model_type))
    ids, positions, labels, lengths = row([8, 8])
    labels[0, :8] = -100
    changed = torch.cat([ids[:, :8].flip(1), ids[:, 8:]], 1)
    assert (
        causal.loss((ids, positions, labels, lengths)).total == causal.loss((changed, positions, labels, lengths)).total
    )


def test_targets_and_hits_are_counted_within_sequences(tiny):
    model = tiny("llama").eval()
    greedy = model.generate(torch.tensor([[5]]), max_new_tokens=5, min_new_tokens=5, do_sample=False)
    ids = greedy.repeat(1, 2)
    labels = ids.clone()
    labels[0, 2], labels[0, 3] = -100, (labels[0, 3] + 1) % 96
    batch = (ids, torch.arange(6).repeat(1, 2), labels, [6, 6])
    found = CausalLM(model).loss(batch, count_correct=True)
    assert (found.targets, found.correct) == (9, 8)
    assert CausalLM(model).loss(batch).correct is None


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "phi", "mixtral", "lfm2"])
def test_a_filler_gives_every_weight_a_zero_gradient(model_type, tiny, row):
    model = tiny(model_type)
    ids, positions, labels, lengths = row([2])
    found = CausalLM(model).loss((ids, positions, torch.full_like(labels, -100), lengths))
    assert (found.total, found.targets) == (0, 0)
    zeros = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients(model, found.total), zeros, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "lfm2"])
def test_checkpointed_layers_are_recomputed_on_their_own_row(model_type, tiny, row, plain_loss):
    model = tiny(model_type)
    causal = CausalLM(model)
    expected = plain_loss(model, *row())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    calls = []
    block = next(module for name, module in model.named_modules() if name.endswith(("attn.q_proj", "attn.c_attn")))
    found = causal.loss(row())
    causal.loss(row([20, 21]))
    block.register_forward_hook(lambda *_: calls.append(1))
    assert_same_step(model, found, expected)
    assert calls


def test_attention_dropout_acts_in_training_only(tiny, row):
    model = tiny("llama", attention_dropout=0.5)
    causal = CausalLM(model)

    def loss(seed):
        torch.manual_seed(seed)
        return causal.loss(row()).total

    assert loss(0) == loss(0) != loss(1)
    model.eval()
    assert loss(0) == loss(1)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize(("weights", "autocast"), [("float32", "bfloat16"), ("bfloat16", None), ("float16", None)])
def test_half_precision_stays_close_to_float32(model_type, weights, autocast, tiny, row, plain_loss):
    model = tiny(model_type)
    expected = plain_loss(model, *row())
    theirs = torch.cat([gradient.flatten() for gradient in gradients(model, expected).values()])
    causal = CausalLM(model.to(getattr(torch, weights)))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast is not None):
        found = causal.loss(row()).total
    ours = torch.cat([gradient.flatten() for gradient in gradients(model, found).values()])
    assert causal.fallback is None
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=0)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_model_stays_an_ordinary_model(tiny, row):
    model = tiny("gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = row()[0]
    before = model(ids).logits, model.config.to_dict()
    causal = CausalLM(model)
    pending = causal.loss(row())
    assert torch.equal(copy.deepcopy(model)(ids).logits, before[0])
    pending.total.backward()
    with pytest.raises(IndexError):
        causal.loss((ids + 1000, *row()[1:]))
    assert torch.equal(model(ids).logits, before[0])
    assert model.config.to_dict() == before[1]
    assert not any("forward" in vars(module) for module in model.modules())
    assert not model.lm_head._forward_pre_hooks


def test_a_model_from_the_middle_of_training_can_be_pickled(tiny, row):
    model = tiny("llama")
    expected = CausalLM(model).loss(row()).total
    assert CausalLM(pickle.loads(pickle.dumps(model))).loss(row()).total == expected


def test_a_copy_trains_its_own_model(tiny, row, plain_loss):
    causal = copy.deepcopy(CausalLM(tiny("llama"), torch_compile=True))
    assert_same_step(causal.model, causal.loss(row()), plain_loss(causal.model, *row()))


def test_lengths_must_cover_the_row(tiny, row):
    with pytest.raises(ValueError, match=r"shape \[1, 5\]"):
        CausalLM(tiny("llama")).loss((*row()[:3], [5]))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_blocks_serve_every_set_of_lengths(checkpointing, tiny, row, plain_loss):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    model = tiny("llama", num_hidden_layers=3)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    keys = list(model.state_dict())
    causal = CausalLM(model, torch_compile=True)
    causal.loss(row()).total.backward()
    graphs = counters["stats"]["unique_graphs"]
    for lengths in ([30], [3, 4, 5, 6, 7], [7, 7, 7], [2, 50]):
        assert_same_step(model, causal.loss(row(lengths)), plain_loss(model, *row(lengths)))
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert list(copy.deepcopy(model).state_dict()) == keys


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_probe_leaves_no_trace(mode, tiny):
    model = tiny("gpt2", resid_pdrop=0.5)
    model.transformer.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    with mode():
        assert CausalLM(model).fallback is None
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_below_rounding_is_caught(dtype, tiny):
    model = tiny("llama", initializer_range=0.02).to(dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output + 1e-12 * args[0].cumsum(1))
    assert "mix packed sequences" in CausalLM(model).fallback


def test_a_recurrence_behind_zero_weights_is_caught(tiny):
    model = tiny("llama")
    model.model.convolution = nn.Conv1d(32, 32, 3)
    assert "convolutional layers" in CausalLM(model).fallback


def test_a_recurrence_of_plain_layers_behind_zero_weights_is_caught():
    model = RwkvForCausalLM(RwkvConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2))
    for block in model.rwkv.blocks:
        nn.init.zeros_(block.attention.output.weight)
        nn.init.zeros_(block.feed_forward.value.weight)
    assert "padded batches" in str(CausalLM(model).fallback)


def test_a_model_that_sees_padding_runs_one_by_one(tiny, row, plain_loss):
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    causal = CausalLM(model)
    assert "one by one" in causal.fallback
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))


def test_an_unknown_cap_is_caught_while_logits_are_small(tiny, row, plain_loss):
    def cap(_, __, output):
        output.logits = output.logits.clamp(-30, 30)

    model = tiny("llama", initializer_range=0.02)
    model.register_forward_hook(cap)
    causal = CausalLM(model)
    assert "own head" in causal.fallback
    model.lm_head.weight.data *= 150
    torch.testing.assert_close(causal.loss(row()).total, plain_loss(model, *row()))


@pytest.mark.parametrize("model_type", ["qwen3", "phi"], ids=["tied", "with a bias"])
def test_trained_rows_of_tokens_keep_the_fused_head(model_type, tiny, row, plain_loss):
    model = with_trained_rows(tiny(model_type))
    causal = CausalLM(model)
    assert causal.fallback is None
    assert any(
        gradient.any()
        for name, gradient in gradients(model, causal.loss(row()).total).items()
        if "tokens_delta" in name
    )
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "phi"])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_bias": True}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}]
)
def test_lora_on_the_head_keeps_the_fused_head(settings, model_type, tiny, row, plain_loss):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False} | settings)
    causal = CausalLM(model := get_peft_model(tiny(model_type), config).get_base_model())
    assert causal.fallback is None
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))
    summed = -causal.log_probs(row()).of_labels.sum()
    assert_same_step(model, causal.loss(row())._replace(total=summed), plain_loss(model, *row()))


def test_scoring_turns_off_the_dropout_of_the_heads_adapter(tiny, row):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.5)
    model = get_peft_model(tiny("llama"), config).get_base_model()
    for scoring in (True, False):
        causal = CausalLM(model, scoring=scoring)
        assert causal.loss(row()).total.equal(causal.loss(row()).total) == scoring


def test_an_adapter_on_the_head_is_trained(tiny, row, plain_loss):
    class Adapted(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) + hidden @ self.delta

    model = tiny("llama")
    model.lm_head = Adapted(32, 96)
    model.lm_head.delta = nn.Parameter(torch.zeros(32, 96))
    causal = CausalLM(model)
    assert "Adapted is not a plain linear layer" in causal.fallback
    assert_same_step(model, causal.loss(row()), plain_loss(model, *row()))
    ids, positions, labels, lengths = row([2])
    filler = causal.loss((ids, positions, torch.full_like(labels, -100), lengths)).total
    assert filler == 0
    assert len(gradients(model, filler)) == len(list(model.parameters()))
