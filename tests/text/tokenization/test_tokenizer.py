import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.errors import UserError
from lightning_llm.text.tokenization.tokenizer import CORTEX_TOKENS, load_tokenizer

BYTES = load_tokenizer("bytes")
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {"role": "assistant", "think": "T", "content": "A"},
]


@given(st.text())
def test_bytes_gives_one_id_a_byte_and_loses_nothing(text):
    ids = BYTES.encode(text, split_special_tokens=True)
    assert ids == list(text.encode())
    assert BYTES.decode(ids) == text


def test_bytes_has_the_cortex_tokens_after_the_bytes():
    assert BYTES.encode("".join(CORTEX_TOKENS)) == sorted(BYTES.all_special_ids) == list(range(256, 267))
    assert (BYTES.eos_token, BYTES.pad_token, BYTES.unk_token, BYTES.bos_token) == ("</s>", "<pad>", "<unk>", None)


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (CHAT, {}, "<system>S</s><user>U</s><assistant><think>T</think><answer>A</answer></s>"),
        (CHAT[2:], {"answer_tags": False}, "<assistant><think>T</think>A</s>"),
        ([CHAT[2] | {"think": ""}], {}, "<assistant><think></think><answer>A</answer></s>"),
        ([{"role": "assistant", "content": " A\n"}], {}, "<assistant><answer> A\n</answer></s>"),
        (CHAT[1:2], {"add_generation_prompt": True}, "<user>U</s><assistant>"),
    ],
)
def test_bytes_renders_the_cortex_template(messages, options, expected):
    assert BYTES.apply_chat_template(messages, tokenize=False, **options) == expected


@pytest.mark.parametrize("model_type", [None, "llama", "gpt2", "qwen3", "gemma2", "mixtral", "modernbert"])
def test_transformers_loads_the_saved_bytes_tokenizer_beside_any_model(tmp_path, model_type):
    BYTES.save_pretrained(tmp_path)
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.encode(" e\u0301 中\n</s>") == [*" e\u0301 中\n".encode(), 256]
    assert loaded.chat_template == BYTES.chat_template
    assert tokenizer_digest(loaded) == tokenizer_digest(BYTES)


@pytest.mark.parametrize("make", [lambda: load_tokenizer("bytes"), ByT5Tokenizer], ids=["fast", "slow"])
def test_the_digest_follows_the_ids_and_not_the_last_call(make):
    tokenizer = make()
    digest = tokenizer_digest(tokenizer)
    tokenizer(["a", "bcdef"], padding=True, truncation=True, max_length=3)
    assert tokenizer_digest(tokenizer) == digest
    tokenizer.add_tokens(["new"])
    assert tokenizer_digest(tokenizer) != digest


@pytest.mark.parametrize("files", [{}, {"tokenizer.json": "{"}, {"config.json": '{"model_type": "gpt2"}'}])
def test_a_folder_without_a_tokenizer_gets_one_message(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=rf"\Atokenizer .*{tmp_path.name}.*or bytes\.\Z"):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "distilbert/distilgpt2",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_the_digest_survives_saving_and_loading(tmp_path, name):
    tokenizer = load_tokenizer(name)
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer_digest(load_tokenizer(tmp_path)) == tokenizer_digest(tokenizer) != tokenizer_digest(BYTES)
