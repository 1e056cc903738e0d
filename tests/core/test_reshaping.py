"""`columns` and `transform` give the batches of the file that one would otherwise have written."""

import importlib
import json
import random
import re
import sys

import pandas as pd
import pytest

from lightning_llm import PackedTextDataset, Source
from lightning_llm.cli import main
from lightning_llm.errors import UserError
from tests.core.tasks import TASKS, TEXTS, batches, data_for, records_for
from tests.harness.launch import write_config
from tests.harness.tiny import write_jsonl

SUFFIXES = {"last": "!"}


def nested(record):
    return {"id": 7, "My Data": {f"x_{name}": [value] for name, value in record.items()}}


def flat(record):
    return {name.removeprefix("x_"): value for name, (value,) in record["My Data"].items()}


def with_suffix(record):
    return {"text": record["text"] + SUFFIXES["last"]}


def texts(*texts, **settings):
    return batches(data_for("pretrain", [{"text": text} for text in texts], **settings))


@pytest.mark.parametrize("task", TASKS)
def test_columns_and_transform_each_give_the_clean_files_batches(tmp_path, task):
    clean = records_for(task, tmp_path)
    expected = batches(data_for(task, write_jsonl(tmp_path / "clean.jsonl", clean)))
    frame = pd.DataFrame(map(nested, clean)).assign(text="unused" if task == "sft" else None).dropna(axis=1)
    frame.to_parquet(tmp_path / "theirs.parquet")
    frame.assign(**{"My Data": frame["My Data"].map(json.dumps)}).to_csv(tmp_path / "theirs.csv")
    columns = {f"my data.x_{name}.0": name for name in clean[0]}
    for path in (tmp_path / "theirs.parquet", tmp_path / "theirs.csv"):
        assert batches(data_for(task, path, columns=columns)) == expected
    assert batches(data_for(task, tmp_path / "theirs.parquet", transform=flat)) == expected


def test_columns_rename_inside_messages_and_a_chosen_field_beats_its_rivals():
    expected = batches(data_for("sft", [{"prompt": "Q", "completion": "A"}]))
    theirs = [{"log": {"turns": [{"who": "user", "said": "Q"}, {"who": "bot", "said": "A"}]}}]
    columns = {"log.turns": "messages", "log.turns.who": "role", "log.turns.said": "content"}
    assert batches(data_for("sft", theirs, columns=columns)) == expected
    rivals = [{"instruction": "old", "output": "old", "new_q": "Q", "new_a": "A", "system": "S"}]
    columns = {"new_q": "prompt", "new_a": "completion", "system": None}
    assert batches(data_for("sft", rivals, columns=columns)) == expected
    swapped = [{"prompt": "A", "completion": "Q"}]
    assert batches(data_for("sft", swapped, columns={"prompt": "completion", "completion": "prompt"})) == expected


def test_a_source_has_its_own_and_the_datamodules_serve_the_rest():
    sources = [Source([{"a": "one"}], columns={"a": "text"}), Source([{"b": "two"}]), Source([{"text": "three"}])]
    data = data_for("pretrain", sources, columns={"b": "text"}, transform=with_suffix)
    assert batches(data) == texts("one!", "two!", "three!")


def test_a_column_that_a_record_lacks_is_counted_and_a_misspelt_one_refused():
    records = [{"prompt": "Q", "completion": "A", "persona": "S"}, {"prompt": "Q", "completion": "B"}]
    assert data_for("sft", records, columns={"persona": "system"}).report()["changed"] == {
        "without the column persona": 1
    }
    with pytest.raises(UserError, match=r"<list>:1: no such column: .* Did you mean persona"):
        data_for("sft", records, columns={"persnoa": "system"}).report()
    with pytest.raises(UserError, match="both a and b"):
        data_for("sft", records, columns={"a": "prompt", "b": "prompt"})


@pytest.mark.parametrize(
    ("task", "record", "columns"),
    [
        ("sft", {"id": "17", "frage": "Q", "antwort": "A"}, {"frage": "prompt", "antwort": "completion"}),
        ("sft", {"gold": "A", "question": "Q"}, {"question": "prompt", "gold": "completion"}),
        ("sft", {"question": "Q", "answers": {"text": ["A"]}}, {"question": "prompt", "answers.text.0": "completion"}),
        (
            "sft",
            {"dialog": [{"speaker": "user", "utterance": "Q"}, {"speaker": "bot", "utterance": "A"}]},
            {"dialog": "messages", "dialog.speaker": "role", "dialog.utterance": "content"},
        ),
        ("dpo", {"prompt": "Q", "loser": "B", "winner": "A"}, {"winner": "chosen", "loser": "rejected"}),
        ("grpo", {"aufgabe": "What is two and two?", "result": "4"}, {"aufgabe": "prompt"}),
        ("pretrain", {"url": "https://example.org/a/long/address", "title": "T", "raw": "Words."}, {"raw": "text"}),
    ],
)
def test_the_message_for_an_unknown_shape_gives_columns_that_mend_it(tmp_path, task, record, columns):
    pd.DataFrame([record]).to_parquet(tmp_path / "theirs.parquet")
    for train in [[record]] + [tmp_path / "theirs.parquet"] * ("answers" not in record):
        with pytest.raises(UserError) as refusal:
            data_for(task, train).report()
        offered = json.loads(re.search(r"Try columns: (\{.*?\})", str(refusal.value))[1])
        assert offered == columns
        assert data_for(task, train, columns=offered).report()["records_kept"] == 1


def test_the_message_for_an_unknown_manifest_gives_columns(tmp_path):
    records = [{"clip": clip["audio_path"], "words": clip["transcription"]} for clip in records_for("asr", tmp_path)]
    with pytest.raises(UserError, match=re.escape('Try columns: {"clip": "audio", "words": "text"}')):
        data_for("asr", records).report()


def test_a_transform_gives_none_one_or_several_and_each_keeps_its_line(tmp_path):
    def words(record):
        if record["text"] == "broken":
            return record["missing"]
        return None if record["text"] == "skip" else ({"text": word} for word in record["text"].split())

    path = write_jsonl(tmp_path / "a.jsonl", ["one two", "skip", "broken", "three"])
    data = data_for("pretrain", path, transform=words, max_bad_fraction=0.5)
    assert batches(data) == texts("one", "two", "three")
    assert data.report()["dropped"] == {"left out by transform": 1, "transform failed": 1}
    assert "a.jsonl:3: transform failed: it raised KeyError" in data.report()["examples"]["transform failed"][0]
    with pytest.raises(UserError, match=r"a.jsonl:1: transform raised ZeroDivisionError"):
        data_for("pretrain", path, transform=lambda record: 1 / 0).report()


def test_editing_what_a_transform_uses_never_meets_a_stale_cache(monkeypatch):
    data = data_for("pretrain", [{"text": "one"}], transform=with_suffix)
    assert batches(data) == texts("one!")
    monkeypatch.setitem(SUFFIXES, "last", "?")
    assert batches(data_for("pretrain", [{"text": "one"}], transform=with_suffix)) == texts("one?")
    assert data.preview(1) == data_for("pretrain", [{"text": "one?"}]).preview(1)


def test_an_unchanged_transform_is_not_run_again(tmp_path, capsys):
    def loud(record):
        print("ran")
        return record

    for _ in range(2):
        texts("one", transform=loud)
    assert capsys.readouterr().out.count("ran") == 1


def test_a_transform_that_draws_gives_every_process_the_same_and_leaves_its_generator_alone(tmp_path):
    def drawn(record):
        return {"text": f"{random.random():.6f}"}

    random.seed(1)
    expected = random.Random(1).random()
    first = texts(*TEXTS, transform=drawn, cache_dir=tmp_path / "first")
    assert random.random() == expected
    assert texts(*TEXTS, transform=drawn, cache_dir=tmp_path / "second") == first
    assert sum(batch["position_ids"][0].count(0) for batch in first) >= len(TEXTS)


def test_a_config_names_a_transform_by_its_import_path_and_sees_its_helper_change(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_jsonl(tmp_path / "a.jsonl", [{"body": "One"}])
    options = {"train": "a.jsonl", "tokenizer": "bytes", "columns": {"body": "text"}, "transform": "my_shapes.fix"}
    write_config(
        tmp_path / "c.yaml", {"data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": options}}
    )
    monkeypatch.setattr(sys, "argv", ["lightning-llm", "inspect", "--config=c.yaml", "--json"])
    for method, expected in (("upper", "NE"), ("casefold", "ne")):
        code = f"def helper(text): return text.{method}()\ndef fix(record): return helper(record['text'])\n"
        (tmp_path / "my_shapes.py").write_text(code)
        sys.modules.pop("my_shapes", None)
        importlib.invalidate_caches()
        main()
        assert json.loads(capsys.readouterr().out)["samples"][0][1]["text"].startswith(expected)
    with pytest.raises(UserError, match=r'transform: "my_shapes.fox" cannot be imported'):
        texts("one", transform="my_shapes.fox")


def test_the_dataset_without_lightning_takes_them_on_a_source():
    source = Source([{"body": "one"}], columns={"body": "text"}, transform=with_suffix)
    (batch,) = PackedTextDataset(source, "bytes")
    assert batch["input_ids"].tolist() == [[*b"one!", 256]]
