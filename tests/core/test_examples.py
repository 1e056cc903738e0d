"""The tasks in `examples/` take the steps of a plain PyTorch loop, which runs each sequence alone."""

import ast
import copy
import inspect
from importlib import import_module

import pytest
import torch
from torch.nn import functional

import lightning_llm
from tests.harness.launch import succeed, write_config
from tests.harness.tasks import BLOOM
from tests.harness.tiny import LLAMA, check_same_weights, exported, write_jsonl
from tests.tasks.chats import BYTES, PLAIN_SGD, conversations, new_model, pairs, saved_model

STEPS = 3
WEIGHTED = [record | {"weight": [0.5, 2, 0, 1.25, 30][number]} for number, record in enumerate(conversations(5))]
# The records are far below the budget of all the micro-batches together, so each step takes them all.
DATA = {"max_length": 128, "batch_tokens": 128, "batches_per_step": 5}
DATA |= {"chat_template_kwargs": {"answer_tags": False}}


def labelled(messages):
    """By the template of the `bytes` tokenizer, without its answer tags: a role's token, the text, and an EOS."""
    ids, labels = [], []
    for message in messages:
        text = [*message["content"].encode(), BYTES.eos_token_id]
        ids += [BYTES.convert_tokens_to_ids(f"<{message['role']}>"), *text]
        labels += [-100, *(text if message["role"] == "assistant" else [-100] * len(text))]
    return torch.tensor(ids), torch.tensor(labels)


def cross_entropy(model, messages, **options):
    ids, labels = labelled(messages)
    return functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum", **options)


def per_label(total):
    return total / sum((labelled(record["messages"])[1] != -100).sum() for record in WEIGHTED)


def weighted(model, reference):
    return per_label(sum(record["weight"] * cross_entropy(model, record["messages"]) for record in WEIGHTED))


def smoothed(model, reference):
    return per_label(sum(cross_entropy(model, record["messages"], label_smoothing=0.1) for record in WEIGHTED))


def positive(model, reference):
    def gain(pair, side):
        messages = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]
        return cross_entropy(reference, messages).detach() - cross_entropy(model, messages)

    gains = [(gain(pair, "chosen"), gain(pair, "rejected")) for pair in pairs(5)]
    margins = torch.stack([chosen - rejected - 5 * (-chosen).relu() for chosen, rejected in gains])
    return -functional.logsigmoid(0.3 * margins).mean()


TASKS = {
    "weighted_sft": ("WeightedSFT", "examples.weighted_sft.WeightedData", WEIGHTED, weighted),
    "smoothed_sft": ("SmoothedSFT", "lightning_llm.SFTDataModule", WEIGHTED, smoothed),
    "dpo_positive": ("DPOPositive", "lightning_llm.DPODataModule", pairs(5), positive),
}


@pytest.mark.parametrize("name", TASKS)
def test_an_example_is_short_and_uses_only_public_names(name):
    source = inspect.getsource(import_module(f"examples.{name}"))
    assert len(source.splitlines()) < 30
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_llm"):
            assert node.module == "lightning_llm"
            assert {alias.name for alias in node.names} <= set(lightning_llm.__all__)
        assert not isinstance(node, ast.Attribute) or node.attr == "__init__" or not node.attr.startswith("_")


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("config", [LLAMA, BLOOM], ids=["llama", "bloom"])
@pytest.mark.parametrize("name", TASKS)
def test_an_example_takes_the_steps_of_a_plain_loop(name, config, processes, tmp_path):
    module, datamodule, records, loss_of = TASKS[name]
    model = {"model": saved_model(tmp_path / "base", config), **PLAIN_SGD, "learning_rate": 0.01}
    data = DATA | {"train": str(write_jsonl(tmp_path / "train.jsonl", records))}
    settings = {
        "model": {"class_path": f"examples.{name}.{module}", "init_args": model},
        "data": {"class_path": datamodule, "init_args": data},
        "trainer": {"max_steps": STEPS, "default_root_dir": str(tmp_path / "run")},
    }
    succeed(["fit", "--config", write_config(tmp_path / "config.yaml", settings)], processes)

    plain = new_model(config)
    reference, optimizer = copy.deepcopy(plain), torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(plain, reference).backward()
        optimizer.step()
    trained = exported(tmp_path / "run" / "model")
    check_same_weights(trained, {key: plain.state_dict()[key] for key in trained})
    assert max((trained[key] - reference.state_dict()[key]).abs().max() for key in trained) > 1e-3
