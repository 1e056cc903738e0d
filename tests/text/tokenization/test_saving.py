"""A tokenizer comes back as it was trained with, also beside a model for which transformers prefers another class."""

import pytest
from transformers import AutoTokenizer

from lightning_llm import PretrainDataModule, PretrainModule
from lightning_llm.text.tokenization.tokenizer import load_tokenizer, save_tokenizer
from tests.harness.tiny import LLAMA, documents, trainer, write_jsonl

TEXT = " e\u0301 中\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen2")
    data = PretrainDataModule(write_jsonl(folder / "a.jsonl", documents(4)), max_length=32, cache_dir=folder)
    fitting = trainer(folder, max_steps=1)
    fitting.fit(PretrainModule(model_config=LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1}), data)
    fitting.save_checkpoint(folder / "last.ckpt")
    PretrainModule.load_from_checkpoint(folder / "last.ckpt").export(folder / "model")
    return folder


@pytest.mark.parametrize("trust", [None, False, True])
def test_transformers_gives_the_trained_ids_from_the_export_of_a_checkpoint(run, trust, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert AutoTokenizer.from_pretrained(run / "model", trust_remote_code=trust).encode(TEXT) == list(TEXT.encode())


@pytest.mark.parametrize("model_type", ["qwen2", "llama"])
def test_the_next_stage_saves_it_so_again_and_only_where_that_is_needed(run, tmp_path, model_type):
    save_tokenizer(load_tokenizer(run / "model"), tmp_path, model_type)
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == list(TEXT.encode())
    is_pinned = "auto_map" in (tmp_path / "tokenizer_config.json").read_text()
    assert is_pinned == any(tmp_path.glob("*.py")) == (model_type == "qwen2")
