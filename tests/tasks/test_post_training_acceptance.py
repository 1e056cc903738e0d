"""Real weights and real learning: a classifier, a reward model's export, and a model that learns to use a tool."""

import json
import random
import re

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import lightning_llm as llm
from lightning_llm.demos.data import products
from lightning_llm.demos.tools import calculator, calling_tokenizer, lessons
from tests.harness.tiny import trainer
from tests.tasks.test_grpo_acceptance import CONFIG

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1200)]


def passages(real_data, label, count, held_out):
    """Of other files, books or articles than those on the other side of `held_out`."""
    folder = real_data / "text"
    if label in ("books", "wikitext2"):
        lines = (line for path in sorted(folder.glob(f"en/{label}-*")) for line in path.read_bytes().splitlines())
        texts = [json.loads(line)["text"] for line in lines]
    else:
        texts = [path.read_text() for path in sorted(folder.glob(f"{label}/*.txt"))]
    cut = len(texts) * 3 // 4
    own = [" ".join(each.split()) for text in (texts[cut:] if held_out else texts[:cut]) for each in text.split("\n")]
    chosen = random.Random(0).sample([text for text in own if len(text) >= 60], count)
    return [{"text": text[:200], "label": label} for text in chosen]


def test_distilbert_tells_held_out_texts_by_language_and_source_and_pipeline_agrees(real_data, tmp_path):
    labels = ["books", "ja", "ko", "wikitext2", "zh"]
    train, test = (
        [r for label in labels for r in passages(real_data, label, *how)] for how in [(120, False), (60, True)]
    )
    torch.manual_seed(0)
    module = llm.ClassificationModule(
        "distilbert/distilbert-base-uncased", schedule="linear", warmup_steps=0.1, learning_rate=1e-4
    )
    data = llm.ClassificationDataModule(train, test=test, max_length=48, batch_tokens=640)
    (run := trainer(tmp_path, max_epochs=1, gradient_clip_val=1.0)).fit(module, data)
    (scores,), lines = run.test(module, data, verbose=False), run.predict(module, data)
    print(f"\nAfter {run.global_step} steps: {scores}")
    assert scores["test/accuracy"] > 0.95
    module.export(tmp_path / "export")
    found = pipeline("text-classification", tmp_path / "export")(
        [r["text"] for r in test], truncation=True, max_length=48, batch_size=16
    )
    assert [each["label"] for each in found] == [line["prediction"] for line in lines]
    assert [each["score"] for each in found] == pytest.approx(
        [max(line["scores"].values()) for line in lines], abs=1e-4
    )


def test_a_real_reward_model_scores_the_same_in_transformers(real_data, tmp_path):
    records = json.loads((real_data / "preference" / "dpo_alpaca_en.json").read_bytes())
    records = [r for r in records if not r["input"] and r["chosen"] != r["rejected"]][:8]
    module, data = llm.RewardModule("HuggingFaceTB/SmolLM2-135M-Instruct", lora=True), llm.DPODataModule(records)
    (run := trainer(tmp_path, max_steps=2)).fit(module, data)
    scores = [line["chosen"] for line in run.predict(module, data)]
    module.export(folder := tmp_path / "export")
    chats = [
        [{"role": "user", "content": r["instruction"]}, {"role": "assistant", "content": r["chosen"]}] for r in records
    ]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, padding=True, return_tensors="pt")
    with torch.no_grad():
        assert AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[
            :, 0
        ].tolist() == pytest.approx(scores, abs=1e-3)


def accuracy(model, tokenizer, records, **sampling):
    """With transformers' own `generate`, and a tool loop that shares nothing with ours. Also the share that calls."""

    def said(texts):
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
        ids = model.generate(**inputs, max_new_tokens=70, **sampling)[:, inputs["input_ids"].shape[1] :]
        return [text.partition("</s>")[0] for text in tokenizer.decode(ids)]

    torch.manual_seed(0)
    asked = [f"<system>calculator</s><user>{record['question']}</s><assistant>" for record in records]
    answers, form = (
        said(asked),
        r'<tool_call>\{"name": "calculator", "arguments": \{"expression": "(\d+)\*(\d+)"\}\}</tool_call>',
    )
    calls = {number: found for number, text in enumerate(answers) if (found := re.fullmatch(form, text))}
    later = [f"{asked[n]}{call[0]}</s><tool>{int(call[1]) * int(call[2])}</s><assistant>" for n, call in calls.items()]
    final = dict(enumerate(answers)) | dict(zip(calls, said(later) if later else (), strict=True))
    return sum(final[n] == record["answer"] for n, record in enumerate(records)) / len(records), len(calls) / len(
        records
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_tiny_model_learns_to_call_the_calculator_and_gains_20_points(tmp_path, seed):
    records, tokenizer = random.Random(seed).sample(list(products()), 1600), calling_tokenizer()
    held_out, train = records[:200], records[200:]
    torch.manual_seed(seed)
    warm = llm.SFTModule(
        model_config=CONFIG | {"initializer_range": 0.06}, learning_rate=3e-3, schedule="wsd", decay_share=0.3
    )
    # Each product comes eight times. With the same few calls in every epoch, the model would learn those by heart.
    shown = list(lessons(train * 8, seed))
    data = llm.SFTDataModule(shown, tokenizer=tokenizer, max_length=128, batch_tokens=1024, seed=seed, dedup=False)
    trainer(tmp_path, max_steps=1200, gradient_clip_val=1.0).fit(warm, data)
    ways = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True, "top_k": 0}}
    before = {way: accuracy(warm.model, tokenizer, held_out, **options) for way, options in ways.items()}

    settings = {
        "tools": calculator,
        "max_tool_calling_iterations": 1,
        "max_completion_length": 80,
        "learning_rate": 1e-3,
    }
    module = llm.GRPOModule(
        warm.model, reward_funcs=llm.numeric_answer_reward, schedule="linear", warmup_steps=3, **settings
    )
    data = llm.GRPODataModule(train, tokenizer=tokenizer, max_length=32, batch_tokens=8 * (20 + 8 * 80), seed=seed)
    trainer(tmp_path, max_steps=40, gradient_clip_val=1.0).fit(module, data)
    after = {way: accuracy(module.model, tokenizer, held_out, **options) for way, options in ways.items()}
    print(f"\nSeed {seed}, (accuracy, share that calls): {before} after SFT, {after} after GRPO")
    assert all(after[way][0] >= before[way][0] + 0.2 for way in ways)
