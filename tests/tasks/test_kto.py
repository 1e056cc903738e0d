"""KTO against TRL on the same mismatched pairs, and the shapes of its records."""

import pytest
import torch

from lightning_llm import DPODataModule, KTODataModule, KTOModule, UserError
from tests.harness.tiny import LLAMA, sequences_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, Logged, feedback, new_model, pairs, saved_model
from tests.tasks.peers import PEER, check_step, one_step

# Of equal length, so that each micro-batch holds three.
RECORDS = [{"prompt": f"ask {n}?", "completion": f"say {n * 7 % 10}{n}", "label": n % 3 > 0} for n in range(6)]
SETTINGS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}


def tuned():
    """It likes all of these answers a little more than its reference does, so the KL is above zero."""
    model, ids = new_model(), torch.tensor([BYTES.encode("<user>ask 0?</s><assistant><answer>say 71</answer></s>")])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad()
    return model


@pytest.mark.parametrize(
    ("loss_type", "processes"), [("kto", 1), ("apo_zero_unpaired", 1), pytest.param("kto", 2, marks=pytest.mark.slow)]
)
def test_loss_gradient_and_metrics_equal_trls(tmp_path, loss_type, processes):
    """TRL takes our two micro-batches in turn, and mismatches the answers of each as we do."""
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    roles, models = {"prompt": "user", "completion": "assistant"}, (tuned(), new_model())
    rows = [record | {key: [{"role": roles[key], "content": record[key]}] for key in roles} for record in RECORDS]
    arguments = KTOConfig(str(tmp_path), per_device_train_batch_size=3, loss_type=loss_type, **SETTINGS, **PEER)
    peer = KTOTrainer(*models, arguments, train_dataset=Dataset.from_list(rows), processing_class=BYTES)
    batches = [peer.data_collator(list(peer.train_dataset)[start : start + 3]) for start in (0, 3)]
    # It has shuffled the records.
    records = [RECORDS[int(BYTES.decode(row["prompt_ids"]).partition("?")[0][-1])] for row in peer.train_dataset]
    loss = sum(peer.compute_loss(peer.model.train(), batch) for batch in batches) / 2
    settings = {"model": saved_model(tmp_path / "policy"), "ref_model": saved_model(tmp_path / "reference")}
    tuned().save_pretrained(tmp_path / "policy")
    data = {"train": str(write_jsonl(tmp_path / "marked.jsonl", records)), "shuffle": False}
    data |= {"max_length": 20, "batch_tokens": 60, "batches_per_step": 2}
    weights, logged = one_step(
        tmp_path, ("KTO", settings | SETTINGS | {"loss_type": loss_type}), ("KTO", data), processes
    )
    check_step(weights, logged, peer.model, loss)
    for name in ("kl", "rewards/chosen", "rewards/rejected", "rewards/margins"):
        assert logged[name] == pytest.approx(sum(peer._metrics["train"][name]) / 2, abs=1e-5)
    assert (logged["kl"] > 0) == (loss_type == "kto")


def test_each_shape_of_record_gives_its_last_answer_with_its_mark():
    talk = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
    records = [
        {"prompt": "a", "completion": "b", "label": True},
        {"instruction": "a", "input": "", "output": "b", "kto_tag": "False"},
        {"conversations": talk, "label": 1},
        {"prompt": "a", "chosen": "y", "rejected": "n"},
    ]
    data = KTODataModule(records, tokenizer="bytes", shuffle=False, chat_template_kwargs={"answer_tags": False})
    (batch,) = data.train_dataloader()
    assert (batch["good"], batch["sequence_counts"]) == ([True, False, True, True, False], [1, 1, 1, 2])
    assert BYTES.decode(batch["labels"][batch["labels"] >= 0]) == "b</s>b</s>d</s>y</s>n</s>"
    assert [sample[0][0] for sample in data.preview(2)] == ["Good: ", "Bad: "]
    short, long = "<user>a</s><assistant>", "<user>a</s><assistant>b</s><user>c</s><assistant>"
    expected = [short + "y", short + "n", short + "b", long + "b", short + "d"]
    assert BYTES.decode(sequences_of(batch["mismatched"])) == [text + "</s>" for text in expected]


@pytest.mark.parametrize(("mark", "message"), [({}, "looked for label, kto_tag"), ({"label": 3}, "true or false")])
def test_a_record_without_a_clear_mark_is_named(tmp_path, mark, message):
    path = write_jsonl(tmp_path / "marked.jsonl", [RECORDS[0], {"prompt": "a", "completion": "b"} | mark])
    with pytest.raises(UserError, match=f"marked.jsonl:2.*{message}"):
        KTODataModule(path, tokenizer="bytes").report()


@pytest.mark.parametrize(("config", "lora"), [(LLAMA, {"r": 2}), (MIXTRAL, None)])
def test_it_starts_at_one_half_and_learns(tmp_path, config, lora):
    module = KTOModule(saved_model(tmp_path / "base", config), lora=lora, aux_loss_coef=0, **PLAIN_SGD)
    run = trainer(tmp_path, max_steps=3, callbacks=[logged := Logged()], enable_checkpointing=False)
    run.fit(module, KTODataModule(feedback(10)))
    assert logged.rows[0]["train/loss"] == pytest.approx(0.5, abs=1e-6)
    assert logged.rows[2]["train/rewards/margins"] > logged.rows[1]["train/rewards/margins"] > 0


def test_a_score_does_not_depend_on_the_records_beside_it(tmp_path):
    module = KTOModule(saved_model(tmp_path / "policy", seed=1), ref_model=saved_model(tmp_path / "reference"))
    whole, alone = (trainer(tmp_path).predict(module, KTODataModule(own)) for own in (feedback(5), feedback(5)[4:]))
    assert [line["targets"] for line in whole] == [1, 1, 1, 1, 2]
    torch.testing.assert_close(
        [whole[4][name] for name in ("loss", "margin")], [alone[0]["loss"], alone[0]["margin"]], atol=1e-5, rtol=0
    )
    with pytest.raises(UserError, match="cannot learn from the batches of DPODataModule"):
        trainer(tmp_path, max_steps=1).fit(module, DPODataModule(pairs(2)))
