import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig, GenerationConfig, T5Config

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.pretrained import load_model, position_limit
from lightning_llm.modeling.packed.model import CausalLM

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 16}


def load(model=None, config=None, tokenizer=None, **kwargs):
    return load_model(AutoModelForCausalLM, model, config, tokenizer, kwargs)


@pytest.mark.parametrize(("given", "size"), [({}, 64), ({"vocab_size": 10}, 64), ({"vocab_size": 128}, 128)])
def test_a_new_model_takes_the_tokenizers_vocabulary(given, size, tokenizer):
    model = load(config=LLAMA | given, tokenizer=tokenizer)
    assert model.lm_head.weight.shape == (size, 16)
    assert (model.config.bos_token_id, model.config.eos_token_id, model.generation_config.eos_token_id) == (1, 3, 3)
    assert model.dtype == torch.float32


def test_the_eos_embedding_learns_when_it_is_also_the_pad_token(tokenizer):
    model = load(config=LLAMA, tokenizer=tokenizer)
    ids = torch.tensor([[5, tokenizer.eos_token_id, 6]])
    model(ids, labels=ids).loss.backward()
    assert model.get_input_embeddings().weight.grad[tokenizer.eos_token_id].any()


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "mixtral", "jamba"])
def test_a_saved_config_is_accepted_as_it_is(model_type, tiny, tokenizer):
    original = tiny(model_type, authors_own_key=True, pad_token_id=3)
    saved = json.loads(json.dumps(original.config.to_dict()))
    rebuilt = load(config=saved, tokenizer=tokenizer)
    rebuilt.load_state_dict(original.state_dict())
    assert rebuilt.config.to_dict() == original.config.to_dict() | {"dtype": "float32"}


def test_aliases_and_older_keys_are_accepted(tokenizer):
    assert load(config=LLAMA | {"rope_theta": 500.0}, tokenizer=tokenizer).config.rope_parameters["rope_theta"] == 500
    assert load(config=SIZES | {"model_type": "gpt2"}, tokenizer=tokenizer).config.n_embd == 16


@pytest.mark.parametrize(
    ("config", "kwargs", "message"),
    [
        (None, {}, "exactly one of model"),
        (SIZES, {}, "needs a model_type"),
        (LLAMA | {"model_type": "lama"}, {}, "Did you mean llama"),
        (LLAMA | {"hiden_size": 8}, {}, 'no setting "hiden_size". Did you mean hidden_size'),
        (LLAMA | {"hidden_size": "wide"}, {}, "hidden_size"),
        (LLAMA | {"num_attention_heads": 3}, {}, "attention heads"),
        (SIZES | {"model_type": "bert"}, {}, "not a causal language model"),
        (SIZES | {"model_type": "bert-generation"}, {}, "not a causal language model"),
        ({"model_type": "t5"}, {}, "not a causal language model"),
        (LLAMA, {"dtype": "bf16"}, 'dtype "bf16" is not one of'),
        (LLAMA, {"attn_implementation": "fastest"}, "fastest"),
        (LLAMA, {"colour": "red"}, "colour"),
    ],
)
def test_a_wrong_setting_gets_one_line(config, kwargs, message, tokenizer):
    with pytest.raises(UserError, match=message) as caught:
        load(config=config, tokenizer=tokenizer, **kwargs)
    assert "\n" not in str(caught.value)


def test_weights_load_in_float32_unless_asked_otherwise(tiny, tmp_path):
    original = tiny("llama").bfloat16()
    original.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).lm_head.weight, original.lm_head.weight.float())
    assert load(str(tmp_path)).dtype == torch.float32
    assert load(tmp_path, dtype="float16").dtype == torch.float16
    assert load(original) is original
    assert original.dtype == torch.bfloat16
    assert load(original, dtype="float32").dtype == torch.float32


def test_embeddings_grow_alike_everywhere_and_never_shrink(tiny, tokenizer):
    grown = []
    for seed in (1, 2):
        model = tiny("qwen3", vocab_size=40)
        old = model.lm_head.weight.clone()
        torch.manual_seed(seed)
        grown.append(load(model, tokenizer=tokenizer).lm_head.weight)
        assert torch.equal(grown[-1][:40], old)
        assert model.lm_head.weight is model.get_input_embeddings().weight
    assert len(grown[0]) == 64
    assert torch.equal(*grown)
    assert len(load(tiny("llama"), tokenizer=tokenizer).lm_head.weight) == 96


def test_an_export_stops_on_both_the_models_and_the_tokenizers_tokens(tiny, tokenizer, tmp_path):
    model = tiny("llama")
    model.generation_config.eos_token_id = [7, 8]
    load(model, tokenizer=tokenizer).save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [7, 8, 3]
    assert load(tmp_path, tokenizer=tokenizer).generation_config.eos_token_id == [7, 8, 3]


def test_a_wrong_place_gets_one_message(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"cut short")
    BertConfig().save_pretrained(tmp_path / "bert")
    T5Config().save_pretrained(tmp_path / "t5")
    for place, message in {
        tmp_path / "missing": "no such folder",
        tmp_path: "holds no config.json.*Did you mean",
        tmp_path / "model" / "config.json": "is a file",
        tmp_path / "model": "cannot be loaded",
        tmp_path / "bert": "not a causal language model",
        tmp_path / "t5": "not a causal language model",
        "nobody/nothing": "not a folder and cannot be loaded from the Hub",
    }.items():
        with pytest.raises(UserError, match=message):
            load(place, local_files_only=True)


def test_a_model_without_a_head_is_refused(tiny):
    with pytest.raises(UserError, match="LlamaModel, not a causal language model"):
        load(tiny("llama").model)


def test_another_auto_class_gets_its_own_kind(tokenizer):
    model = load_model(AutoModelForMaskedLM, None, SIZES | {"model_type": "bert"}, tokenizer, {})
    assert type(model).__name__ == "BertForMaskedLM"
    with pytest.raises(UserError, match="AutoModelForMaskedLM cannot load"):
        load_model(AutoModelForMaskedLM, None, LLAMA, tokenizer, {})


@pytest.mark.parametrize(
    ("model_type", "extra", "limit"),
    [("gpt2", {}, 20), ("opt", {}, 20), ("gptj", {"rotary_dim": 4}, 20), ("roberta", {"is_decoder": True}, 18)],
)
def test_the_position_limit_is_the_longest_input_that_runs(model_type, extra, limit):
    model = load(config=SIZES | extra | {"model_type": model_type, "max_position_embeddings": 20})
    assert position_limit(model) == limit
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


@pytest.mark.parametrize("model_type", ["llama", "bloom", "jamba"])
def test_other_positions_have_no_limit(model_type, tiny):
    assert position_limit(tiny(model_type)) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_trained_models_take_the_fast_path(name, dtype, tolerance, row, plain_loss):
    model = load(name, dtype=dtype)
    causal = CausalLM(model)
    assert causal.fallback is None
    with torch.no_grad():
        torch.testing.assert_close(causal.loss(row()).total, plain_loss(model, *row()), rtol=tolerance, atol=0)
