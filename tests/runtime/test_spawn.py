"""`ddp_spawn`, `ddp_fork` and `ddp_notebook` train in child processes, and the caller's module must get the result."""

import multiprocessing

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, exported, trainer, write_jsonl

pytestmark = pytest.mark.slow


def fit_in_children(folder):
    """In a fresh process, since one that has run a backward pass cannot fork ranks."""
    torch.set_num_threads(1)
    corpus = write_jsonl(folder / "corpus.jsonl", documents(20))
    given = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA, vocab_size=267))
    kinds = {
        "config": {"model_config": LLAMA},
        "lora": {"model_config": LLAMA, "lora": True},
        "object": {"model": given},
    }
    for kind, options in kinds.items():
        module = PretrainModule(**options, optimizer=SGD, learning_rate=0.1)
        data = PretrainDataModule(corpus, tokenizer="bytes", max_length=32, batch_tokens=64)
        trainer(folder / kind, strategy="ddp_fork", devices=2, max_steps=2, callbacks=[RunFolder()]).fit(module, data)
        module.export(folder / kind / "callers")
    given.save_pretrained(folder / "given")


def test_the_callers_module_exports_the_weights_that_its_children_trained(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    caller = multiprocessing.get_context("spawn").Process(target=fit_in_children, args=(tmp_path,))
    caller.start()
    caller.join(300)
    caller.kill()
    assert caller.exitcode == 0
    for kind in ("config", "lora", "object"):
        check_same_weights(exported(tmp_path / kind / "callers"), exported(tmp_path / kind / "model"), 0)
    check_same_weights(exported(tmp_path / "given"), exported(tmp_path / "object" / "model"), 0)
