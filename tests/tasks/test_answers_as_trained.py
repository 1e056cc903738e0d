"""A chat model learns to stop, and any program that loads its export asks it as training did."""

import copy
import datetime
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, pipeline

from lightning_llm import DPODataModule, DPOModule, RunFolder, SFTDataModule, SFTModule
from lightning_llm.cli import main
from lightning_llm.text.chat.sandbox import render_trusted
from tests.harness.tiny import LLAMA, check_same_weights, exported, sequences_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, conversations, new_model, pairs, saved_model

TEMPLATE = (
    "{{ mood | default('flat') }}\n{% for m in messages %}{{ m.role[0] }}\n{{ m.content }}<|done|>{% endfor %}"
    "{{ 'a\n' * add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
QUESTION = {"role": "user", "content": "Hi"}
# The same question has three answers, so that only a prompt that is written as in training gets the right one.
LESSONS = [
    ([QUESTION], None, "Yes"),
    ([QUESTION], TOOLS, "No"),
    ([QUESTION, CALL | {"weight": 0}, {"role": "tool", "content": "7"}], TOOLS, "Seven"),
]
WIDE = LLAMA | {"hidden_size": 32, "initializer_range": 0.15}


def lessons(folder):
    records = [{"messages": [*asked, {"role": "assistant", "content": a}], "tools": t} for asked, t, a in LESSONS]
    return write_jsonl(folder / "lessons.jsonl", records)


def greedy(model, ids, end):
    """The trained model itself, a token at a time."""
    new = []
    while new[-1:] != [end] and len(new) < 12:
        new.append(int(model.eval()(input_ids=torch.tensor([ids + new])).logits[0, -1].argmax()))
    return new


def answers_of(chat):
    """With the tokens that the pipeline made, of which the last must be the one that stopped it."""
    for asked, tools, _ in LESSONS:
        (result,) = chat(asked, tools=tools, do_sample=False, max_new_tokens=12, return_tensors=True)
        yield result["generated_token_ids"]


@pytest.mark.parametrize(
    ("lora", "tied"), [(None, False), ({"r": 8}, False), ({"r": 8}, True)], ids=["full", "lora", "lora, tied"]
)
def test_a_pipeline_on_any_export_gives_the_trained_models_answers_and_stops(tmp_path, lora, tied):
    base = saved_model(tmp_path / "base", WIDE | {"tie_word_embeddings": tied})
    module, run = SFTModule(base, lora=lora, learning_rate=0.01), tmp_path / "run"
    data = SFTDataModule(
        lessons(tmp_path), chat_template=TEMPLATE, chat_template_kwargs={"mood": "glad"}, shuffle=False
    )
    trainer(run, max_steps=120, callbacks=[RunFolder()]).fit(module, data)

    tokenizer, expected = data.tokenizer, {}
    end = tokenizer.convert_tokens_to_ids("<|done|>")
    for ids in sequences_of(next(iter(SFTDataModule(**settings_of(data, tmp_path)).train_dataloader()))):
        text = tokenizer.decode(ids)
        prompt = tokenizer.encode(text[: text.rindex("a\n") + 2])
        assert prompt + greedy(module.model, prompt, end) == ids
        expected[text.rpartition("a\n")[2].removesuffix("<|done|>")] = ids
    expected = [expected[answer] for _, _, answer in LESSONS]

    main(["export", str(run), str(tmp_path / "command")])
    chats = [pipeline("text-generation", str(folder), device="cpu") for folder in (run / "model", tmp_path / "command")]
    if lora:
        main(["export", str(run), adapter := str(tmp_path / "adapter"), "--adapter"])
        by_peft = {"model": AutoPeftModelForCausalLM.from_pretrained(adapter), "tokenizer": adapter}
        chats += [pipeline("text-generation", **given, device="cpu") for given in ({"model": adapter}, by_peft)]
    for chat in chats:
        assert list(answers_of(chat)) == expected

    following = SFTModule(
        shutil.move(tmp_path / ("adapter" if lora else "command"), tmp_path / "moved"), lora=bool(lora)
    )
    again = SFTDataModule(lessons(tmp_path))
    (found,) = trainer(tmp_path).validate(following, SFTDataModule(val=lessons(tmp_path)), verbose=False)
    trainer(tmp_path, max_steps=1).fit(following, again)
    following.export(tmp_path / "next", adapter=bool(lora))
    assert found["val/mean_token_accuracy"] == 1
    assert sorted(sequences_of(next(iter(again.train_dataloader())))) == sorted(expected)
    assert list(answers_of(pipeline("text-generation", str(tmp_path / "next"), device="cpu"))) == expected


def settings_of(data, folder):
    return {"train": lessons(folder), "tokenizer": data.tokenizer, "chat_template_kwargs": data.chat_template_kwargs}


def test_an_adapters_base_holds_no_copy_of_the_weights_and_is_there_only_if_needed(tmp_path):
    base = saved_model(tmp_path / "base")
    path = write_jsonl(tmp_path / "chats.jsonl", conversations(2))
    for name, template in (("plain", None), ("grown", TEMPLATE)):
        module = SFTModule(base, lora=True)
        trainer(tmp_path, max_steps=1).fit(module, SFTDataModule(path, chat_template=template))
        module.export(tmp_path / name, adapter=True)
    assert json.loads((tmp_path / "plain" / "adapter_config.json").read_text())["base_model_name_or_path"] == base
    links = [path.resolve() for path in (tmp_path / "grown" / "base").iterdir() if path.is_symlink()]
    assert links == [tmp_path / "base" / "model.safetensors"]


def untuned(folder, sign):
    """A model that has a row for `<|done|>`, and only one sign that it never learnt it."""
    tokenizer = copy.deepcopy(BYTES)
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    tokenizer.chat_template = None if sign == "no template" else TEMPLATE
    model = new_model(WIDE)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = [256] if sign == "no stop" else [256, 267]
    if sign == "twin rows":
        model.lm_head.weight.data[267] = model.lm_head.weight.data[266]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize("sign", ["no template", "no stop", "twin rows", None])
def test_lora_trains_the_rows_of_chat_tokens_only_if_the_model_never_learnt_them(tmp_path, sign):
    before, module = untuned(tmp_path / "base", sign).state_dict(), SFTModule(tmp_path / "base", lora=True)
    # As in a notebook, where the model is looked at before there is any data.
    repr(module.model)
    trainer(tmp_path, max_steps=2).fit(module, SFTDataModule(lessons(tmp_path), chat_template=TEMPLATE))
    module.export(tmp_path / "merged")
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (exported(tmp_path / "merged")[table] != before[table]).any(1)
        assert changed.nonzero().flatten().tolist() == ([267] if sign else [])


@pytest.mark.parametrize("began_without_rows", [False, True])
def test_a_resumed_run_trains_the_rows_that_it_began_with(tmp_path, monkeypatch, began_without_rows):
    before, path = untuned(tmp_path / "base", "no stop").state_dict(), write_jsonl(tmp_path / "pairs.jsonl", pairs(16))

    def fit(name, steps):
        torch.manual_seed(steps if name == "resumed" else 2)
        module = DPOModule(tmp_path / "base", lora={"r": 2}, learning_rate=0.01, gradient_checkpointing=True)
        data = DPODataModule(path, max_length=128, batch_tokens=128)
        trainer(tmp_path / name, max_steps=steps, callbacks=[RunFolder()]).fit(module, data)

    with monkeypatch.context() as patch:
        if began_without_rows:
            patch.setattr("lightning_llm.core.module.builder.rows_to_add", lambda *_: [])
        fit("unbroken", 4)
        fit("resumed", 2)
    fit("resumed", 4)
    main(["export", str(tmp_path / "resumed"), str(tmp_path / "export")])
    for folder in (tmp_path / "resumed" / "model", tmp_path / "export"):
        check_same_weights(exported(folder), exported(tmp_path / "unbroken" / "model"), 0)
    assert exported(tmp_path / "export")["lm_head.weight"].equal(before["lm_head.weight"]) == began_without_rows


def test_an_adapter_that_trains_on_keeps_what_it_learnt_when_it_gets_rows(tmp_path):
    untuned(tmp_path / "base", "twin rows")
    first = SFTModule(tmp_path / "base", lora={"trainable_token_indices": [7, 3]}, learning_rate=0.1)
    trainer(tmp_path, max_steps=2).fit(first, SFTDataModule(lessons(tmp_path)))
    first.export(tmp_path / "adapter", adapter=True)
    second, ids = SFTModule(tmp_path / "adapter", lora=True), torch.tensor([[3, 7, 267]])
    assert second.model.active_peft_config.trainable_token_indices["lm_head"] == [3, 7, 267]
    torch.testing.assert_close(second.model(ids).logits[..., 8:], first.model(ids).logits[..., 8:])


ENDLESS = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
    "{{ 'ASSISTANT:' * add_generation_prompt }}"
)


def test_a_template_without_an_end_token_teaches_the_eos(tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    module, data = SFTModule(new_model(), learning_rate=0.01), SFTDataModule(path, chat_template=ENDLESS)
    trainer(tmp_path, max_steps=40).fit(module, data)
    assert data.preview(1) == [[("USER: Hi ASSISTANT:", False), (" Yes</s>", True), (" ", False)]]
    module.export(tmp_path / "model")
    (result,) = pipeline("text-generation", str(tmp_path / "model"))([QUESTION], do_sample=False, max_new_tokens=20)
    assert result["generated_text"][-1]["content"] == " Yes"


DATED = "{{ day or strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"


def at(monkeypatch, day):
    """Also for a template that reads the clock, which it then does in this process."""
    now = datetime.datetime(2031, 5, day, 12)
    clock = SimpleNamespace(now=lambda: now, today=now.date, fromtimestamp=datetime.date.fromtimestamp)
    monkeypatch.setattr("lightning_llm.text.chat.template.render", render_trusted)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    monkeypatch.setattr("lightning_llm.core.datamodule.chat.date", clock, raising=False)


@pytest.mark.parametrize("template", [DATED, ENDLESS], ids=["dated", "endless"])
@pytest.mark.parametrize("by_first_release", [False, True])
def test_a_run_keeps_its_ids_on_another_day_and_without_its_cache(tmp_path, monkeypatch, template, by_first_release):
    path = write_jsonl(tmp_path / "chats.jsonl", conversations(12))

    def fit(name, steps, day):
        at(monkeypatch, day)
        sizes = {"max_length": 160, "batch_tokens": 160, "val_size": 2, "cache_dir": tmp_path / f"cache-{day}"}
        data = SFTDataModule(path, chat_template=template, **sizes)
        monkeypatch.setattr(SFTDataModule, "state_version", 1 if by_first_release and day == 1 else 2, raising=False)
        fitting = trainer(tmp_path / name, max_steps=steps, callbacks=[RunFolder()])
        fitting.fit(SFTModule(new_model(), learning_rate=0.01), data)
        return data

    fit("unbroken", 4, 1)
    fit("resumed", 2, 1)
    if by_first_release:
        checkpoint = torch.load(saved := tmp_path / "resumed" / "checkpoints" / "step-2.ckpt")
        del checkpoint["SFTDataModule"]["date"]
        torch.save(checkpoint, saved)
        os.utime(saved, (datetime.datetime(2031, 5, 1, 20).timestamp(),) * 2)
    data = fit("resumed", 4, 2)
    assert data.preview(1)[0][0][0].startswith("01 May 2031" if template == DATED else "USER")
    check_same_weights(exported(tmp_path / "resumed" / "model"), exported(tmp_path / "unbroken" / "model"), 0)


def test_a_date_that_a_variable_settles_leaves_the_cache_good_on_any_day(tmp_path, monkeypatch):
    path, cached = write_jsonl(tmp_path / "chats.jsonl", conversations(2)), []
    for day in (1, 2):
        at(monkeypatch, day)
        settings = {"chat_template": DATED, "chat_template_kwargs": {"day": "Monday"}, "cache_dir": tmp_path / "cache"}
        SFTDataModule(path, tokenizer="bytes", **settings).report()
        cached.append(sorted((tmp_path / "cache").rglob("*")))
    assert cached[0] == cached[1]


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_smollm2s_base_model_learns_to_stop_under_lora(tmp_path):
    records = [{"prompt": f"What is {n} plus 1?", "completion": f"It is {n + 1}."} for n in range(48)]
    sizes = {"chat_template": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 192, "batch_tokens": 192}
    module = SFTModule("HuggingFaceTB/SmolLM2-135M", lora=True, learning_rate=1e-3)
    trainer(tmp_path, max_steps=20).fit(module, SFTDataModule(write_jsonl(tmp_path / "sums.jsonl", records), **sizes))
    module.export(tmp_path / "adapter", adapter=True)
    asked = [{"role": "user", "content": "What is 71 plus 1?"}]
    chat = pipeline("text-generation", str(tmp_path / "adapter"))
    (result,) = chat(asked, do_sample=False, max_new_tokens=30, return_tensors=True)
    text = AutoTokenizer.from_pretrained(tmp_path / "adapter").decode(result["generated_token_ids"])
    assert text.endswith("assistant\nIt is 72.<|im_end|>")
    tuned = SFTModule("HuggingFaceTB/SmolLM2-135M-Instruct", lora=True)
    assert tuned.model.active_peft_config.trainable_token_indices is None
