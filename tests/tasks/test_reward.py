"""Reward models against TRL, and their exports in transformers."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from lightning_llm import DPODataModule, RewardModule, UserError
from lightning_llm.cli.models import load
from lightning_llm.text.chat.template import with_template
from tests.harness.tiny import LLAMA, WITH_DROPOUT, check_same_weights, trainer, write_jsonl
from tests.tasks.chats import BYTES, PLAIN_SGD, new_model, pairs, saved_model
from tests.tasks.judges import classifier
from tests.tasks.peers import PEER, check_step, one_step

RECORDS = [record | {"margin": number / 4} for number, record in enumerate(pairs(5))]


def conversation(record, side):
    return [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record[side]}]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", RECORDS)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_loss_gradient_and_metrics_equal_trls(tmp_path, path, processes):
    """With each record's margin and with centring. Our step has several batches, and fillers."""
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    (model := classifier(num_labels=1)).save_pretrained(tmp_path / "base")
    BYTES.save_pretrained(tmp_path / "base")
    rows = [{side: conversation(r, side) for side in ("chosen", "rejected")} | {"margin": r["margin"]} for r in RECORDS]
    arguments = RewardConfig(str(tmp_path), center_rewards_coefficient=0.3, **PEER)
    peer = RewardTrainer(model, arguments, train_dataset=Dataset.from_list(rows), processing_class=BYTES)
    loss = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
    settings = {"model": str(tmp_path / "base"), "center_rewards_coefficient": 0.3}
    data = {"train": str(path), "max_length": 128, "batch_tokens": 128, "batches_per_step": 5}
    weights, logged = one_step(tmp_path, ("Reward", settings), ("DPO", data), processes)
    check_step(weights, logged, peer.model, loss)
    for name in ("accuracy", "margin", "mean_reward"):
        assert logged[name] == pytest.approx(peer._metrics["train"][name][0], abs=1e-5)


def test_a_prompt_is_computed_once_and_the_margins_add_up(tmp_path, path):
    model, seen = classifier(num_labels=1), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    lines = trainer(tmp_path).predict(RewardModule(model, margin=2), DPODataModule(path, tokenizer=BYTES))
    whole = sum(
        len(BYTES.apply_chat_template(conversation(r, s))["input_ids"]) for r in RECORDS for s in ("chosen", "rejected")
    )
    assert seen[-1] == whole - sum(len(record["prompt"].encode()) + 2 for record in RECORDS)
    short = torch.tensor([2 + record["margin"] - line["margin"] for record, line in zip(RECORDS, lines, strict=True)])
    assert [line["loss"] for line in lines] == pytest.approx(short.exp().log1p().tolist(), abs=1e-5)


def padding_with_eos():
    (tokenizer := with_template(BYTES, BYTES.chat_template)).pad_token = None
    return tokenizer


@pytest.mark.parametrize(
    ("config", "tokenizer", "lora", "adapter"),
    [(LLAMA, BYTES, None, False), (WITH_DROPOUT, padding_with_eos(), {"r": 2}, False), (LLAMA, BYTES, {"r": 2}, True)],
    ids=["whole", "merged, without a padding token", "adapter"],
)
def test_a_language_model_gets_a_head_and_its_export_scores_the_same_in_transformers(
    tmp_path, path, config, tokenizer, lora, adapter
):
    module = RewardModule(saved_model(tmp_path / "base", config, tokenizer=tokenizer), lora=lora, **PLAIN_SGD)
    trainer(tmp_path, max_steps=2).fit(module, data := DPODataModule(path, max_length=128))
    scores = [line["chosen"] for line in trainer(tmp_path).predict(module, data)]
    module.export(folder := tmp_path / "export", adapter=adapter)
    model, theirs = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [conversation(record, "chosen") for record in RECORDS]
    inputs = theirs.apply_chat_template(chats, padding=True, return_tensors="pt")
    assert model(**inputs).logits[:, 0].tolist() == pytest.approx(scores, abs=1e-5)
    found = pipeline("text-classification", folder)(theirs.apply_chat_template(chats, tokenize=False))
    assert [each["score"] for each in found] == pytest.approx(scores, abs=1e-5)
    again = trainer(tmp_path).predict(RewardModule(folder, lora=adapter), DPODataModule(path, max_length=128))
    assert [line["chosen"] for line in again] == pytest.approx(scores, abs=1e-5)
    with pytest.raises(UserError, match="judges texts, and writes none"):
        load(str(folder), "cpu")


def test_a_checkpoint_alone_gives_the_model_back(tmp_path, path):
    module = RewardModule(saved_model(tmp_path / "base"), quantize="4bit", **PLAIN_SGD)
    (run := trainer(tmp_path, max_steps=2)).fit(module, DPODataModule(path))
    run.save_checkpoint(tmp_path / "a.ckpt")
    check_same_weights(RewardModule.load_from_checkpoint(tmp_path / "a.ckpt").state_dict(), module.state_dict(), 0)


def test_what_cannot_be_used_is_refused_by_name(tmp_path, path):
    with pytest.raises(
        UserError, match=r"LlamaForCausalLM has no head for sequences. Give model as a name or a folder"
    ):
        trainer(tmp_path, max_steps=1).fit(RewardModule(new_model()), DPODataModule(path, tokenizer=BYTES))
    broken = write_jsonl(tmp_path / "broken.jsonl", [RECORDS[0] | {"margin": "large"}])
    with pytest.raises(UserError, match=r"broken.jsonl:1.*margin must be a finite number"):
        trainer(tmp_path, max_steps=1).fit(RewardModule(model_config=LLAMA), DPODataModule(broken))
