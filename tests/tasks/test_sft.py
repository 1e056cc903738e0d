"""SFT against a padded transformers forward pass, and what its exports do."""

import json
import math
import pickle
import sys

import pytest
import torch
from transformers import pipeline

from lightning_llm import DPODataModule, SFTDataModule, SFTModule, UserError
from lightning_llm.cli import main
from lightning_llm.modeling.generation import replies as generation
from tests.harness.tiny import LLAMA, check_same_weights, exported, sequences_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, conversations, new_model, pairs, saved_model


def padded(records):
    """Each message is tokenised by hand, and only the assistant's have labels."""
    rows = []
    for record in records:
        ids, labels = [], []
        for message in record["messages"]:
            is_answer = message["role"] == "assistant"
            body = BYTES.encode(("<answer>{}</answer></s>" if is_answer else "{}</s>").format(message["content"]))
            ids += BYTES.encode(f"<{message['role']}>") + body
            labels += [-100, *(body if is_answer else [-100] * len(body))]
        rows.append(torch.tensor([ids, [1] * len(ids), labels]).T)
    ids, mask, labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).unbind(2)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("route", ["packed", "own loader", "experts"])
def test_a_step_equals_that_of_a_padded_forward_pass(tmp_path, route):
    records, config = conversations(7), MIXTRAL if route == "experts" else LLAMA
    plain, batch = new_model(config), padded(records)
    output = plain(**batch, **({"output_router_logits": True} if route == "experts" else {}))
    output.loss.backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()

    module, run = SFTModule(new_model(config), **PLAIN_SGD | {"learning_rate": 1.0}), trainer(tmp_path, max_steps=1)
    budget = {} if route == "experts" else {"max_length": 100, "batch_tokens": 100, "batches_per_step": 8}
    if route == "own loader":
        run.fit(module, torch.utils.data.DataLoader([batch], batch_size=None))
    else:
        run.fit(module, SFTDataModule(write_jsonl(tmp_path / "chats.jsonl", records), **budget))
    labels = batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(2) == labels)[labels != -100].float().mean()
    assert float(run.callback_metrics["train/loss"]) == pytest.approx(output.loss.item(), abs=1e-5)
    assert float(run.callback_metrics["train/mean_token_accuracy"]) == pytest.approx(accuracy.item(), abs=1e-6)
    check_same_weights(module.model.state_dict(), plain.state_dict())


def test_conversations_are_packed_whole_and_once(tmp_path):
    records = conversations(30)
    expected = sorted(BYTES.apply_chat_template(record["messages"])["input_ids"] for record in records)
    (pickled := tmp_path / "chats.pkl").write_bytes(pickle.dumps(expected))
    for path in (write_jsonl(tmp_path / "chats.jsonl", [record["messages"] for record in records]), pickled):
        batches = list(SFTDataModule(path, tokenizer="bytes", max_length=100, batch_tokens=200).train_dataloader())
        assert sorted(ids for batch in batches for ids in sequences_of(batch)) == expected
        assert max(batch["input_ids"].numel() for batch in batches) <= 200
        assert (
            sum(int((batch["labels"] != -100).sum()) for batch in batches) == (padded(records)["labels"] != -100).sum()
        )


def test_bad_and_long_records_are_counted_and_named_by_line(tmp_path):
    user, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
    records = [[user, answer], [user], [user, answer | {"role": "robot"}], [user, answer | {"content": "A" * 50}]]
    path = write_jsonl(tmp_path / "chats.jsonl", records)
    data = SFTDataModule(path, tokenizer="bytes", max_length=20, max_bad_fraction=0.5, shuffle=False)
    report = data.report()
    assert (report["dropped"], report["changed"]) == ({"no assistant turn": 1, "unknown role": 1}, {"truncated": 1})
    assert "chats.jsonl:2: no assistant turn" in report["examples"]["no assistant turn"][0]
    assert data.preview(1) == [[("<user>Q</s><assistant>", False), ("<answer>A</answer></s>", True)]]
    with pytest.raises(UserError, match=r'chats\.jsonl:3: unknown role: role "robot"'):
        SFTDataModule(path, tokenizer="bytes").report()


def test_a_run_with_nothing_left_stops_before_its_first_step(tmp_path):
    run, path = trainer(tmp_path, max_steps=1), write_jsonl(tmp_path / "chats.jsonl", conversations(3))
    with pytest.raises(UserError, match="no label within max_length"):
        run.fit(SFTModule(model_config=LLAMA), SFTDataModule(path, max_length=4))
    assert run.global_step == 0


def test_another_template_meets_no_stale_cache_and_cannot_resume(tmp_path):
    path, template = write_jsonl(tmp_path / "chats.jsonl", conversations(3)), tmp_path / "own.jinja"
    body = "{% for m in messages %}{{ m.role }}SEPARATOR{{ m.content }}</s>{% endfor %}"
    template.write_text(body.replace("SEPARATOR", ":\n"))
    run, data = trainer(tmp_path, max_steps=1), SFTDataModule(path, chat_template=template)
    run.fit(SFTModule(model_config=LLAMA), data)
    run.save_checkpoint(tmp_path / "one.ckpt")
    template.write_text(body.replace("SEPARATOR", "=\n"))
    changed = SFTDataModule(path, tokenizer="bytes", chat_template=template)
    assert changed.preview(1)[0][0][0].startswith("user=\n")
    with pytest.raises(UserError, match="chat_template was"):
        trainer(tmp_path, max_steps=2).fit(SFTModule(model_config=LLAMA), changed, ckpt_path=tmp_path / "one.ckpt")


@pytest.mark.parametrize("lora", [None, {"r": 8}])
def test_an_export_chats_and_stops_in_generate_and_in_a_plain_pipeline(tmp_path, capsys, monkeypatch, lora):
    """The template's end token is new to the model, and is not the tokenizer's EOS."""
    template = (
        "{% for m in messages %}{{ m.role[0] }}\n{{ m.content }}<|done|>{% endfor %}{{ 'a\n' * add_generation_prompt }}"
    )
    path = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    module = SFTModule(
        saved_model(tmp_path / "base"), lora=lora, learning_rate=0.01, sample_prompts=["Hi"], sample_temperature=0
    )
    trainer(tmp_path, max_steps=60).fit(module, SFTDataModule(path, chat_template=template))
    assert module.samples() == [{"prompt": "Hi", "completion": "Yes"}]
    module.export(tmp_path / "whole")
    chat = pipeline("text-generation", str(tmp_path / "whole"), device="cpu")
    (result,) = chat([{"role": "user", "content": "Hi"}], do_sample=False, max_new_tokens=20)
    assert result["generated_text"][-1] == {"role": "assistant", "content": "Yes"}
    if lora:
        module.export(tmp_path / "adapter", adapter=True)
    capsys.readouterr()
    folder = tmp_path / ("adapter" if lora else "whole")
    monkeypatch.setattr(sys, "argv", ["lightning-llm", "generate", str(folder), "--prompt=Hi", "--temperature=0"])
    main()
    assert capsys.readouterr().out == "Yes\n"


def test_every_export_asks_with_the_template_variables_of_its_training(tmp_path, monkeypatch):
    turn = "{{ greeting if m.role == 'user' else '>' }}{{ m.content }}</s>"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ '>' * add_generation_prompt }}"
    path = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    module, run = SFTModule(model_config=LLAMA), trainer(tmp_path, max_steps=1)
    run.fit(module, SFTDataModule(path, chat_template=template, chat_template_kwargs={"greeting": "Oh "}))
    run.save_checkpoint(tmp_path / "one.ckpt")
    module.export(tmp_path / "module")
    SFTModule.load_from_checkpoint(tmp_path / "one.ckpt").export(tmp_path / "loaded")
    main(["export", str(tmp_path / "one.ckpt"), str(tmp_path / "command")])
    asked = []
    monkeypatch.setattr(
        generation, "complete", lambda _, tokenizer, ids, **__: asked.append(tokenizer.decode(ids)) or ""
    )
    for folder in ("module", "loaded", "command"):
        main(["generate", str(tmp_path / folder), "--prompt=Hi"])
    assert asked == ["Oh Hi</s>>"] * 3


def test_an_export_does_not_import_deepspeed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: True)
    SFTModule(new_model(), tokenizer="bytes").export(tmp_path)
    check_same_weights(exported(tmp_path), new_model().state_dict(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_every_real_chat_file_trains_with_nothing_left_out(real_data, tmp_path, tokenizer):
    for path in sorted((real_data / "chat").iterdir()):
        content = path.read_bytes()
        records = json.loads(content) if path.suffix == ".json" else list(map(json.loads, content.splitlines()))
        report = SFTDataModule(path, tokenizer=tokenizer, max_length=100_000).report()
        assert (report["records_kept"], report["dropped"]) == (len(records), {})
        with_tools = sum(record.get("tools", "[]") != "[]" for record in records)
        assert sum(n for note, n in report["changed"].items() if note.startswith("tools listed")) == with_tools
        run = trainer(tmp_path, max_steps=1)
        run.fit(SFTModule(model_config=LLAMA), SFTDataModule(path, tokenizer=tokenizer, batch_tokens=1024))
        assert math.isfinite(run.callback_metrics["train/loss"])


def test_pairs_are_refused_since_the_rejected_answers_would_be_learnt_too(tmp_path):
    data = DPODataModule(write_jsonl(tmp_path / "pairs.jsonl", pairs(2)))
    with pytest.raises(UserError, match="SFTModule cannot learn from the batches of DPODataModule"):
        trainer(tmp_path, max_steps=1).fit(SFTModule(new_model()), data)
