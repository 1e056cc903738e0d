import logging

import pytest
import torch
import transformers

from lightning_llm.errors import UserError
from lightning_llm.modeling.generation.replies import complete


def greedy(model, ids, count):
    """A plain loop without a cache, over the tokens that the tokenizer has."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :64].argmax()))
    return ids[-count:]


def text(tokenizer, ids):
    return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("▁", " ")


def test_greedy_text_ignores_the_checkpoints_sampling_settings(tiny, tokenizer):
    model = tiny("llama")
    expected = greedy(model, [5, 6], 8)
    hostile = {"do_sample": True, "temperature": 9.0, "num_beams": 3, "suppress_tokens": expected, "max_length": 3}
    model.generation_config.update(**hostile)
    assert complete(model, tokenizer, "w5 w6", max_new_tokens=8) == text(tokenizer, expected)
    assert model.generation_config.num_beams == 3


def test_a_model_that_has_diverged_still_gives_a_sample(tiny, tokenizer):
    model = tiny("llama")
    model.lm_head.weight.data.fill_(torch.nan)
    assert complete(model, tokenizer, "w5 w6", max_new_tokens=8, temperature=0.7).startswith(" w")


def test_the_checkpoints_stop_tokens_count(tiny, tokenizer):
    model = tiny("llama")
    expected = greedy(model, [5, 6], 8)
    model.generation_config.eos_token_id = [2, expected[3]]
    before_stop = expected[: expected.index(expected[3])]
    assert complete(model, tokenizer, "w5 w6", max_new_tokens=8) == text(tokenizer, before_stop)


def test_sampling_follows_the_seed_and_top_p(tiny, tokenizer):
    model = tiny("llama")

    def sample(**options):
        return complete(model, tokenizer, "w5 w6", max_new_tokens=8, **options)

    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1) != sample(temperature=1, seed=2)
    assert sample(temperature=1, top_p=1e-6) == sample()


def test_a_training_run_is_not_disturbed(tiny, tokenizer, recwarn, caplog):
    model = tiny("llama", attention_dropout=0.5, max_position_embeddings=4)
    expected = complete(model.eval(), tokenizer, "w5", max_new_tokens=8, temperature=0.7)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.model.norm.eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    recwarn.clear()
    transformers.logging.add_handler(caplog.handler)
    try:
        assert complete(model, tokenizer, "w5", max_new_tokens=8, temperature=0.7) == expected
    finally:
        transformers.logging.remove_handler(caplog.handler)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert not recwarn.list
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_empty_prompt_starts_from_bos(tiny, tokenizer):
    model = tiny("llama")
    assert complete(model, tokenizer, "", max_new_tokens=3) == text(tokenizer, greedy(model, [1], 3))


@pytest.mark.parametrize(("words", "read", "written"), [(28, 28, 4), (32, 22, 10), (50, 22, 10)])
def test_text_stays_within_the_position_limit(words, read, written, tiny, tokenizer):
    model = tiny("gpt2", eos_token_id=3)
    ids = list(range(4, 4 + words))
    found = complete(model, tokenizer, text(tokenizer, ids).strip(), max_new_tokens=10)
    assert found == text(tokenizer, greedy(model, ids[-read:], written))


@pytest.mark.parametrize("wrong", [{"max_new_tokens": 0}, {"temperature": -1}, {"top_p": 0}, {"top_p": 1.5}])
def test_a_wrong_setting_is_refused_by_name(wrong, tiny, tokenizer):
    with pytest.raises(UserError, match=next(iter(wrong))):
        complete(tiny("llama"), tokenizer, "w5", **{"max_new_tokens": 3} | wrong)
