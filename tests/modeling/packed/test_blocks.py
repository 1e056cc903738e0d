"""The faster blocks against the model's own forward pass: the same gradients, less memory, and no more products."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lightning_llm.modeling.packed import forward
from lightning_llm.modeling.packed.blocks import faster_forward
from lightning_llm.modeling.packed.model import CausalLM
from tests.modeling.conftest import with_trained_rows


def with_varied_weights(model):
    """Norms start at one and adapters at zero, which would hide a weight that is left out."""
    for name, weight in model.named_parameters():
        if "norm" in name or "lora_B" in name or "tokens_delta" in name:
            weight.data.normal_(0.5 if "norm" in name else 0, 0.2)
    return model


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("kind", "changes", "lora"),
    [
        ("llama", {"mlp_bias": True}, None),
        ("qwen3", {}, None),
        ("gemma2", {}, None),
        ("llama", {}, {"target_modules": "all-linear"}),
        ("llama", {}, {"target_modules": ["q_proj", "gate_proj"]}),
        ("qwen3", {"pad_token_id": 40}, {"target_modules": ["q_proj"], "trainable_token_indices": list(range(9, 49))}),
        ("llama", {"mlp_bias": True}, {"target_modules": ["up_proj", "down_proj"], "lora_bias": True}),
    ],
)
def test_loss_and_gradients_are_the_models_own(tiny, row, plain_loss, kind, changes, lora):
    model = tiny(kind, **changes)
    model = with_varied_weights(
        get_peft_model(model, LoraConfig(lora_alpha=3, **lora)).get_base_model() if lora else model
    )
    assert any(map(faster_forward, model.modules()))
    found, expected = CausalLM(model).loss(row()).total, plain_loss(model, *row())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    for ours, theirs in zip(gradients(model, found), gradients(model, expected), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_a_float32_adapter_on_a_bfloat16_base_rounds_as_peft_does(tiny):
    model = get_peft_model(tiny("llama").bfloat16(), LoraConfig(target_modules=["q_proj"]))
    layer, states = with_varied_weights(model).get_base_model().model.layers[0].self_attn.q_proj, torch.randn(1, 9, 32)
    found, expected = faster_forward(layer)(states.bfloat16()), layer(states.bfloat16())
    torch.testing.assert_close(found, expected)


def test_only_a_block_with_llamas_very_code_is_replaced(tiny):
    class Shifted(LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states) + 1

    patched = LlamaRMSNorm(4)
    patched.forward = lambda states: states
    assert faster_forward(tiny("qwen3").model.norm)
    assert not any(map(faster_forward, [Shifted(4), patched, tiny("gemma2").model.norm]))


def test_a_third_less_is_stored_and_no_product_is_repeated(tiny, row, monkeypatch):
    def cost():
        path, tokens = CausalLM(model := tiny("llama", intermediate_size=96, num_hidden_layers=4)), row((200,))
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = path.loss(tokens).total
        with FlopCounterMode(display=False) as counter:
            gradients(model, loss)
        return sum(event.self_cpu_memory_usage for event in profile.key_averages()), counter.get_total_flops()

    stored, flops = cost()
    monkeypatch.setattr(forward, "faster_forward", lambda _: None)
    own_stored, own_flops = cost()
    assert flops == own_flops
    assert stored < 0.7 * own_stored


def test_a_few_trained_rows_cost_no_copy_of_their_table(tiny, row):
    path = CausalLM(with_trained_rows(tiny("qwen3", vocab_size=50_000)))
    with torch.profiler.profile(record_shapes=True) as profile:
        path.loss(row()).total.backward()
    copies = [event for event in profile.events() if event.name == "aten::index_copy"]
    assert [event.input_shapes for event in copies if event.input_shapes[0] == [50_000, 32]] == []
