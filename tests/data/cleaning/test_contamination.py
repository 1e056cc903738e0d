"""`decontaminate`, against sets of runs of words that a plain loop makes."""

import json
import random

import pytest

from lightning_llm import (
    DPODataModule,
    GRPODataModule,
    MLMDataModule,
    PackedTextDataset,
    PretrainDataModule,
    PretrainModule,
    SFTDataModule,
    Source,
    UserError,
)
from tests.data.cleaning.texts import data_of, made_up, runs_in, texts_of, trained
from tests.harness.tiny import LLAMA, trainer, write_jsonl

QUESTION = "Natalia sold clips to 48 of her friends in April, and then she sold half as many clips in May."


@pytest.fixture
def quiz(tmp_path):
    return write_jsonl(tmp_path / "quiz.jsonl", [{"id": 1, "question": QUESTION, "choices": {"text": ["72", "96"]}}])


@pytest.mark.parametrize("script", ["latin", "chinese"])
@pytest.mark.parametrize("length", [5, 13])
def test_just_the_records_that_share_a_run_are_dropped_and_counted_by_benchmark(tmp_path, script, length):
    rng, joint = random.Random(0), " " * (script == "latin")
    benchmarks = {name: made_up(20, name, script, words=30) for name in ("first", "second")}
    texts = made_up(150, script=script, words=40)
    for number in range(100):
        borrowed = rng.choice(benchmarks["first"] + benchmarks["second"])
        units, start = borrowed.split() if joint else borrowed, rng.randrange(10)
        texts[number] += f"\n“{joint.join(units[start : start + length + rng.randint(-2, 1)]).upper()}”"
    runs = {name: set().union(*(runs_in(text, length) for text in own)) for name, own in benchmarks.items()}
    hits = {text: next((name for name in runs if runs_in(text, length) & runs[name]), None) for text in texts}
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"q": q} for q in own]) for name, own in benchmarks.items()]
    data = data_of(texts, decontaminate=files, decontaminate_words=length)
    assert sorted(texts_of(data.train_dataloader())) == sorted(text for text, name in hits.items() if name is None)
    assert data.report()["dropped"] == {f"overlaps {name}": list(hits.values()).count(name) for name in runs}


def chat(text):
    return [{"role": "user", "content": [{"type": "text", "text": text}]}, {"role": "assistant", "content": "Yes."}]


class OwnTask(PretrainDataModule):
    def encode(self, record):
        return super().encode({"text": record["body"]})


@pytest.mark.parametrize(
    ("task", "record", "options"),
    [
        (PretrainDataModule, lambda text: {"Content": text, "note": QUESTION}, {}),
        (PretrainDataModule, lambda text: {"input_ids": list(text.encode())}, {}),
        (OwnTask, lambda text: {"body": text}, {}),
        (MLMDataModule, lambda text: {"text": text}, {"mask_token": "<mask>"}),
        (SFTDataModule, lambda text: {"messages": chat(text)}, {}),
        (
            SFTDataModule,
            lambda text: {"messages": [{"role": "system", "content": text}, *chat("Hi")]},
            {"dedup": "near"},
        ),
        (DPODataModule, lambda text: {"prompt": "Hi", "chosen": "Yes", "rejected": text}, {}),
        (GRPODataModule, lambda text: {"prompt": text, "answer": "1"}, {}),
    ],
)
def test_every_text_task_drops_the_record_and_names_both_places(tmp_path, quiz, task, record, options):
    path = write_jsonl(tmp_path / "a.jsonl", [record(text) for text in ("Something else.", f"Q: {QUESTION.lower()}")])
    found = task(path, val=path, tokenizer="bytes", decontaminate=quiz, **options).report()
    assert found["dropped"] == {"overlaps quiz": 1}
    assert found["examples"]["overlaps quiz"] == [f"{path}:2: overlaps quiz: shares words with {quiz}:1"]
    assert found["val"]["dropped"] == {}


def test_a_short_record_is_matched_whole_and_a_very_short_one_is_named(tmp_path, capsys):
    short = "What is the capital of the state of Texas?"
    path = write_jsonl(tmp_path / "quiz.jsonl", [{"question": short, "answer": "Austin"}, {"question": "Who won?"}])
    kept = ["Austin", "Who won?", short.replace("Texas", "Ohio"), "Ask: what is the capital of the state of"]
    assert trained([*kept, f"Texas? And: {short} Austin."], decontaminate=path, shuffle=False) == kept
    assert "cannot match 1 record(s) of quiz" in capsys.readouterr().err


def test_a_source_picks_the_field_and_the_name_and_may_be_remote(server, tmp_path):
    answer = made_up(1)[0]
    write_jsonl(tmp_path / "in" / "test.jsonl", [{"question": QUESTION, "answer": answer}])
    server.publish(tmp_path / "in")
    source = Source(server.urls()[0], name="exam", text_field="question")
    assert data_of([QUESTION, answer], decontaminate=source).report()["dropped"] == {"overlaps exam": 1}
    assert texts_of(PackedTextDataset([{"text": QUESTION}, {"text": answer}], "bytes", decontaminate=source)) == [
        answer
    ]


def test_a_benchmark_without_text_is_refused(quiz):
    with pytest.raises(UserError, match=r"quiz\.jsonl, which has no text of 8 words or more in the field prompt"):
        data_of(["a"], decontaminate=Source(quiz, text_field="prompt")).report()


def test_a_resume_is_refused_with_another_benchmark_but_not_with_a_moved_one(tmp_path, quiz):
    def fit(steps, benchmark, checkpoint=None):
        data = data_of(path, decontaminate=benchmark, max_length=256, batch_tokens=256)
        (fitting := trainer(tmp_path, max_steps=steps)).fit(
            PretrainModule(model_config=LLAMA), data, ckpt_path=checkpoint
        )
        fitting.save_checkpoint(tmp_path / "last.ckpt")

    path = write_jsonl(tmp_path / "a.jsonl", made_up(9))
    fit(1, quiz)
    fit(2, quiz.rename(tmp_path / "moved.jsonl"), tmp_path / "last.ckpt")
    for other in (None, made_up(1, seed=9)):
        with pytest.raises(UserError, match="decontaminate has changed"):
            fit(3, other and [{"text": other[0]}], tmp_path / "last.ckpt")


@pytest.mark.slow
def test_gsm8k_questions_that_are_planted_in_real_text_are_found(real_data):
    questions = [json.loads(line)["question"] for line in (real_data / "math/gsm8k_test.jsonl").open()][:100]
    books = [json.loads(line)["text"] for line in (real_data / "text/en/books-00.jsonl").open()]
    records = [{"text": f"{book} {question}"} for book, question in zip(books, questions, strict=False)]
    found = data_of(
        [real_data / "text/en", Source(records)], decontaminate=real_data / "math/gsm8k_test.jsonl"
    ).report()
    assert found["sources"]["en"]["dropped"] == {}
    assert found["dropped"] == {"overlaps gsm8k_test": 100}
