"""Rollouts against a plain loop, and their draws against the distribution."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lightning_llm.modeling.generation.completions import Prompts, Sampler
from lightning_llm.modeling.generation.sampling import Dice, Sampling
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
        dice, ids = Dice([len(PROMPTS) * copies], [seed]), []
        while len(ids) < most_tokens and not set(ids) & set(stops):
            logits = model(torch.tensor([PROMPTS[row // copies].tolist() + ids]), use_cache=False).logits
            ids += dice.draw((logits[:, -1, :VOCABULARY] / 0.7).softmax(1), torch.tensor([row])).tolist()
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
    assert shapes == [(3, 6)] + [(6, 1)] * 8
    assert completions == plain_loop(model, 2, 9, [], seed=0)


def test_a_model_whose_cache_is_wrong_samples_without_one(tiny):
    def forget(_, args, kwargs):
        return args, kwargs | ({"position_ids": None, "attention_mask": None} if kwargs.get("use_cache") else {})

    model = tiny("llama").eval()
    model.register_forward_pre_hook(forget, with_kwargs=True)
    sampler = Sampler(CausalLM(model, scoring=True), Sampling(0.7), STOPS, VOCABULARY)
    assert "without a key-value cache, as its cache changes its output" in sampler.fallback
    assert sampler.sample([Prompts(PROMPTS, 1)], 2, 6) == [plain_loop(model, 2, 6, STOPS, seed=1)]


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1.0, 1.0, 0), (2.0, 0.8, 0), (0.7, 0.9, 9)])
def test_draws_follow_the_distribution_that_transformers_samples_from(temperature, top_p, top_k):
    logits, count = torch.randn(1, 37, generator=torch.Generator().manual_seed(0)), 40_000
    scores = logits
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 37), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    chances, weights = scores.softmax(1)[0], Sampling(temperature, top_p, top_k).weights(logits)
    shares = Dice([count], [0]).draw(weights.expand(count, -1), torch.arange(count)).bincount(minlength=37) / count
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
