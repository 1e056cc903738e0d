"""Rollouts against a plain loop, and their draws against the distribution."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lightning_llm.modeling.generation.completions import Budget, Prompts, Sampler
from lightning_llm.modeling.generation.sampling import Dice, Sampling, draw
from lightning_llm.modeling.packed.model import CausalLM

PROMPTS = [torch.tensor(ids) for ids in ([5, 9, 30, 41, 7, 8], [11], [60, 61, 62])]
STOPS = range(3, 12)
VOCABULARY = 90
KINDS = ["llama", "gemma2", "gpt2", "mixtral", "mistral", "gpt_oss", "llama4_text", "bloom", "lfm2", "qwen3_5_text"]
KINDS += ["deepseek_v3", "gemma4_text"]


@torch.no_grad()
def plain_loop(model, copies, most_tokens, stops, seed):
    """Each sequence alone and without a cache, with the same dice."""
    completions = []
    for row in range(len(PROMPTS) * copies):
        dice, ids = Dice(len(PROMPTS) * copies, seed), []
        while len(ids) < most_tokens and not set(ids) & set(stops):
            logits = model(torch.tensor([PROMPTS[row // copies].tolist() + ids]), use_cache=False).logits
            ids += draw((logits[:, -1, :VOCABULARY] / 0.7).softmax(1), dice.roll(VOCABULARY)[[row]]).tolist()
        completions.append(ids)
    return completions


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_with_a_cache_samples_what_a_plain_loop_does(tiny, kind):
    model = tiny(kind, **({"resid_pdrop": 0.5} if kind == "gpt2" else {}))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0)
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(0.7), STOPS, VOCABULARY)
    (completions,) = sampler.sample([Prompts(PROMPTS, 4)], 3, 9)
    assert (sampler.fallback, model.training) == (None, True)
    assert completions == plain_loop(model.eval(), 3, 9, STOPS, seed=4)
    assert len(set(map(len, completions))) > 2
    sampler.try_out(PROMPTS, 3, 9, Budget(rows=5))
    assert sampler.sample([Prompts(PROMPTS, 4)], 3, 9, Budget(rows=5)) == [completions]


def test_batches_that_are_sampled_together_get_their_own_draws(tiny):
    model = tiny("mistral").eval()
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(0.7), STOPS, VOCABULARY)
    found = sampler.sample([Prompts(PROMPTS, 4), Prompts(PROMPTS, 5)], 2, 9)
    assert found == [plain_loop(model, 2, 9, STOPS, seed) for seed in (4, 5)]


def test_each_prompt_is_computed_once(tiny):
    model, shapes = tiny("llama").eval(), []
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(0.7), [], VOCABULARY)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
        (completions,) = sampler.sample([Prompts(PROMPTS, 0)], 2, 9)
    assert shapes == [(1, 10)] + [(1, 6)] * 8
    assert completions == plain_loop(model, 2, 9, [], seed=0)


def passes_of(model, sampler, *arguments):
    """The completions, and the tokens of each pass."""
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        return sampler.sample(*arguments), sizes


def test_what_prompts_have_in_common_is_computed_once(tiny):
    model, system = tiny("mistral").eval(), torch.arange(20, 40)
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(0.7), STOPS, VOCABULARY)
    batch = Prompts([torch.cat([system, ids]) for ids in PROMPTS], 2)
    found, sizes = passes_of(model, sampler, [batch], 2, 6)
    assert sizes[0] == 20 + 10
    assert found == Sampler(CausalLM(model), Sampling(0.7), STOPS, VOCABULARY).sample([batch], 2, 6)


def test_waiting_prompts_take_the_place_of_rows_that_have_stopped(tiny):
    model, batches = tiny("llama").eval(), [Prompts([torch.tensor([token]) for token in range(20, 44)], 3)]
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(), STOPS, VOCABULARY)
    (completions,), sizes = passes_of(model, sampler, batches, 1, 40, Budget(rows=4))
    assert [completions] == sampler.sample(batches, 1, 40)
    assert max(sizes) == 4
    assert sum(sizes) == sum(map(len, completions))
    in_waves = sum(max(map(len, completions[start : start + 4])) for start in range(0, 24, 4))
    assert len(sizes) - 24 < 0.7 * in_waves


def test_the_cache_stays_within_its_memory_and_each_prompt_within_its_limit(tiny):
    model = tiny("llama").eval()
    sampler, a_row = Sampler(CausalLM(model, scoring=True), Sampling(0.7), [], VOCABULARY), (6 + 5) * 2 * 2 * 2 * 8 * 4
    (found,), sizes = passes_of(model, sampler, [Prompts(PROMPTS, 0, [5, 9, 2])], 2, 8, Budget(memory=5 * a_row - 1))
    assert max(size for size in sizes[1:]) == 4
    assert found == [ids[:limit] for ids, limit in zip(plain_loop(model, 2, 8, [], 0), [5, 5, 8, 8, 2, 2], strict=True)]


def test_a_model_whose_cache_is_wrong_samples_without_one(tiny):
    def forget(_, args, kwargs):
        is_decoding = kwargs.get("use_cache") or kwargs["position_ids"][0, 0] > 0
        return args, kwargs | ({"position_ids": None, "attention_mask": None} if is_decoding else {})

    model = tiny("llama").eval()
    expected, causal = plain_loop(model, 2, 6, STOPS, seed=1), CausalLM(model, scoring=True)
    model.register_forward_pre_hook(forget, with_kwargs=True)
    sampler = Sampler(causal, Sampling(0.7), STOPS, VOCABULARY)
    assert "without a key-value cache, as its cache changes its output" in sampler.fallback
    assert sampler.sample([Prompts(PROMPTS, 1)], 2, 6, Budget(rows=4)) == [expected]


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1.0, 1.0, 0), (2.0, 0.8, 0), (0.7, 0.9, 9)])
def test_draws_follow_the_distribution_that_transformers_samples_from(temperature, top_p, top_k):
    logits, count = torch.randn(1, 37, generator=torch.Generator().manual_seed(0)), 40_000
    scores = logits
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 37), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    chances, weights = scores.softmax(1)[0], Sampling(temperature, top_p, top_k).weights(logits)
    shares = draw(weights.expand(count, -1), Dice(count, 0).roll(37)).bincount(minlength=37) / count
    assert ((shares - chances).abs() <= 4 * (chances * (1 - chances) / count).sqrt()).all()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_a_gpu_draws_the_tokens_of_the_cpu(tiny, kind):
    found = []
    for device in ("cpu", "cuda"):
        sampler = Sampler(CausalLM(tiny(kind).to(device), scoring=True), Sampling(0.7), STOPS[:2], VOCABULARY)
        assert sampler.fallback is None
        found.append(sampler.sample([Prompts(PROMPTS, 4)], 2, 24))
    assert found[0] == found[1]
