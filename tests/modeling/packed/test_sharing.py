"""Per-token log-probabilities with shared prompts, against the model's own forward pass on each whole sequence."""

import pytest
import torch

from lightning_llm.modeling.packed.model import CausalLM


def plain_log_probs(model, ids, _positions, labels, lengths):
    parts = []
    for sequence, wanted in zip(ids.split(lengths, 1), labels[0].split(lengths), strict=True):
        logits = model(input_ids=sequence, use_cache=False).logits[0, :-1].float()
        parts += [torch.zeros(1), -torch.nn.functional.cross_entropy(logits, wanted[1:], reduction="none")]
    return torch.cat(parts)


def check_equal(model, found, expected):
    """The values, and the gradient of a loss that weighs each token differently."""
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    weights, trained = (
        torch.linspace(-1, 2, len(found)) / len(found),
        [w for w in model.parameters() if w.requires_grad],
    )
    ours, theirs = (torch.autograd.grad(each @ weights, trained, materialize_grads=True) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "shares"),
    [
        *((name, True) for name in ("llama", "qwen3", "gemma2", "gpt2", "mistral", "gpt_oss", "phi", "cohere")),
        *((name, False) for name in ("llama4_text", "bloom", "lfm2")),
    ],
)
def test_a_shared_prompt_is_computed_once_and_changes_nothing(model_type, shares, tiny, branching_row):
    model, seen = tiny(model_type), []
    causal = CausalLM(model, scoring=True)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel())):
        found = causal.log_probs(*branching_row).of_tokens
    assert (sum(seen) == 48 - 16) == shares == (causal.fallback is None)
    check_equal(model, found, plain_log_probs(model, *branching_row[0]))


def test_a_frozen_head_gives_the_same_gradients(tiny, branching_row):
    model = tiny("gemma2", tie_word_embeddings=False)
    model.lm_head.requires_grad_(False)
    found = CausalLM(model, scoring=True).log_probs(*branching_row).of_tokens
    check_equal(model, found, plain_log_probs(model, *branching_row[0]))


def test_the_balancing_loss_counts_a_shared_prompt_for_each_answer(tiny, branching_row):
    model = tiny("mixtral")
    causal = CausalLM(model, scoring=True)
    ids, _, _, lengths = branching_row[0]
    padded = torch.nn.utils.rnn.pad_sequence(ids[0].split(lengths), batch_first=True)
    expected = model(padded, attention_mask=padded > 0, output_router_logits=True).aux_loss
    assert causal.fallback is None
    check_equal(model, causal.log_probs(*branching_row).aux[None], expected[None])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_scoring_has_no_dropout_in_either_pass(checkpointing, tiny, branching_row):
    model, calls = tiny("gpt2", attn_pdrop=0.5, embd_pdrop=0.5, resid_pdrop=0.5), []
    expected = plain_log_probs(model.eval(), *branching_row[0])
    model.train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    causal = CausalLM(model, scoring=True)
    model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    check_equal(model, causal.log_probs(*branching_row).of_tokens, expected)
    assert len(calls) == 1 + checkpointing
    assert all(module.training for module in model.modules())
