"""Records in memory train as the file of them does."""

import json
import os
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
from PIL import Image

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder, SFTDataModule, Source
from lightning_llm.data.sources import memory
from lightning_llm.errors import UserError
from tests.core.tasks import TASKS, batches, data_for, records_for
from tests.harness.launch import launch
from tests.harness.promises import Runs
from tests.harness.tiny import LLAMA, SGD, WITH_DROPOUT, documents, trainer, write_jsonl
from tests.tasks.chats import conversations, saved_model
from tests.tasks.pictures import LLAVA_PROCESSOR


def mapped(records, folder):
    """On disk in another order, among records that a filter takes out."""
    rows = [record | {"place": place} for place, record in enumerate(records)] + [records[0] | {"place": -1}]
    datasets.Dataset.from_list(rows).shuffle(seed=1).save_to_disk(folder / "dataset")
    return datasets.load_from_disk(folder / "dataset").filter(lambda row: row["place"] >= 0).sort("place")


HOLDERS = {
    "list": lambda records, _: records,
    "Dataset": lambda records, _: datasets.Dataset.from_list(records).with_format("torch"),
    "mapped": mapped,
    "DataFrame": lambda records, _: pd.DataFrame(records, index=range(len(records), 0, -1)),
    "Table": lambda records, _: pa.Table.from_pylist(records),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_holder_gives_the_files_batches(tmp_path, task):
    records, settings = records_for(task, tmp_path), {"shuffle": True, "seed": 3}
    expected = batches(data_for(task, write_jsonl(tmp_path / "a.jsonl", records), **settings))
    for name, holder in HOLDERS.items():
        assert batches(data_for(task, holder(records, tmp_path), **settings)) == expected, name


def test_several_windows_in_memory_give_each_record_once_beside_a_file_and_a_validation_set(tmp_path):
    texts = documents(700)
    in_memory = datasets.Dataset.from_dict({"prompt": texts[:600]}).shuffle(seed=0)
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in texts[650:690]])
    train, val = [in_memory, Source(texts[600:650]), file], pd.DataFrame({"prompt": texts[690:]})
    data = pickle.loads(pickle.dumps(data_for("grpo", train, val=val, shuffle=True, window_size=5000)))
    seen = [json.loads(record)["prompt"] for batch in data.train_dataloader() for record in batch["records"]]
    assert sorted(seen) == sorted(texts[:690])
    assert data.report()["val"]["records_kept"] == 10


def test_what_pandas_and_numpy_make_of_records_is_undone(tmp_path):
    records = [
        *conversations(3),
        {"instruction": "Q", "output": "A"},
        {"instruction": "R", "input": "I", "output": "B"},
    ]
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    expected = batches(data_for("sft", write_jsonl(tmp_path / "a.jsonl", records)))
    for frame in (pd.DataFrame(records), pd.read_parquet(tmp_path / "a.parquet").convert_dtypes()):
        assert batches(data_for("sft", frame)) == expected
    ids = [{"input_ids": np.arange(5)}, {"input_ids": (7, 8)}]
    assert batches(data_for("pretrain", ids))[0]["input_ids"] == [[0, 1, 2, 3, 4, 7, 8]]


def test_a_dataset_gives_what_indexing_it_gives():
    records = [{"prompt": "Q", "answer": {"a": 1}}, {"prompt": "R", "answer": "text"}]
    as_json = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    (ours,), (theirs,) = (data_for("grpo", each).train_dataloader() for each in (as_json, records))
    assert ours["records"] == theirs["records"]
    lazy = datasets.Dataset.from_dict({"a": ["one"]}).with_transform(lambda batch: {"text": batch["a"]})
    assert batches(data_for("pretrain", lazy)) == batches(data_for("pretrain", Source(["one"])))


def test_sounds_and_images_may_be_objects(tmp_path):
    clips = records_for("asr", tmp_path)
    sounds = [dict(zip(("array", "sampling_rate"), soundfile.read(clip["audio_path"]), strict=True)) for clip in clips]
    decoded = [{"audio": sound, "text": clip["transcription"]} for sound, clip in zip(sounds, clips, strict=True)]
    assert batches(data_for("asr", decoded)) == batches(data_for("asr", clips))

    def pixels(train):
        (batch,) = SFTDataModule(train, tokenizer="bytes", processor=LLAVA_PROCESSOR).train_dataloader()
        return batch["input_ids"].tolist(), batch["images"][0]["pixel_values"].tolist()

    Image.effect_noise((20, 20), 50).convert("RGB").save(tmp_path / "a.png")
    record = {"question": "What?", "answer": "Noise."}
    held = [record | {"image": Image.open(tmp_path / "a.png").copy()}]
    expected = pixels([record | {"image": tmp_path / "a.png"}])
    assert pixels(held) == pixels(datasets.Dataset.from_list(held)) == expected


def test_changing_a_list_after_giving_it_changes_neither_the_run_nor_the_cache():
    records = [{"text": "one"}]
    data = data_for("pretrain", records)
    records[0]["text"] = "two"
    assert batches(data)[0]["input_ids"] == [[*b"one", 256]]
    assert batches(data_for("pretrain", records))[0]["input_ids"] == [[*b"two", 256]]


def test_a_mapped_dataset_is_digested_once_and_another_selection_of_it_anew(tmp_path, monkeypatch):
    datasets.Dataset.from_dict({"text": ["one", "two"]}).save_to_disk(tmp_path / "d")

    def first(row):
        return batches(data_for("pretrain", datasets.load_from_disk(tmp_path / "d").select([row])))[0]["input_ids"]

    assert (first(0), first(1)) == ([[*b"one", 256]], [[*b"two", 256]])
    monkeypatch.setattr(memory, "content_of", None)
    assert first(1) == [[*b"two", 256]]


def test_a_resume_takes_the_same_records_in_any_holder_and_refuses_others(tmp_path):
    def fit(train, steps):
        data = PretrainDataModule(train, tokenizer="bytes", max_length=32, batch_tokens=64, window_size=600)
        run = trainer(tmp_path / "run", max_steps=steps, callbacks=[RunFolder()])
        run.fit(PretrainModule(model_config=LLAMA), data)
        return run.global_step

    records = [{"text": text} for text in documents(40)]
    fit(records, 1)
    assert fit(datasets.Dataset.from_list(records), 2) == 2
    with pytest.raises(UserError, match="train has changed"):
        fit([*records[:-1], {"text": records[-1]["text"].upper()}], 3)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (
            datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})),
            "DatasetDict of train. Give one split",
        ),
        (datasets.Dataset.from_dict({"text": ["a"]}).to_iterable_dataset(), "read more than once"),
        (iter([{"text": "a"}]), "read more than once"),
        (["a.jsonl", {"text": "a"}], "both sources and records"),
        (["This is a text and no path."], r"give Source\(texts\)"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named text"),
        (pd.DataFrame({"text": []}), "No record of DataFrame is left"),
        ([{"text": "a"}, {"text": None}], "<list>:2: null text"),
    ],
)
def test_data_that_cannot_be_used_says_why(train, words):
    with pytest.raises(UserError, match=words):
        data_for("pretrain", train).report()


class OnADataset(SFTDataModule):
    """As a script that each rank runs builds it. The ranks here are forked, and would draw the same without a seed."""

    def __init__(self, seed_of_order: int | None = 0, cache_dir: str = ""):
        records = datasets.Dataset.from_list([{"talk": each["messages"]} for each in conversations(48)])
        train = records.shuffle(seed=os.getpid() if seed_of_order is None else seed_of_order).select(range(40))
        sizes = {"max_length": 128, "batch_tokens": 160, "batches_per_step": 4, "window_size": 3000}
        super().__init__(train, columns={"talk": "messages"}, val_size=3, cache_dir=cache_dir, **sizes)


@pytest.mark.slow
def test_a_killed_run_of_two_processes_on_a_dataset_resumes_exactly(tmp_path):
    model = {"model": saved_model(tmp_path / "base", WITH_DROPOUT), "optimizer": SGD, "learning_rate": 0.05}
    config = {
        "model": {"class_path": "lightning_llm.SFTModule", "init_args": model},
        "data": {"class_path": f"{__name__}.OnADataset", "init_args": {"cache_dir": str(tmp_path / "cache")}},
        "trainer": {"max_steps": 12},
        "save_every": 1,
        "validate_every": 4,
    }
    runs = Runs(tmp_path, config)
    runs.check_kill_and_resume(tmp_path / "killed", "save:5", 2, 2)
    unseeded = launch(runs.command(tmp_path / "unseeded", "--data.seed_of_order=null", "--seed_everything=false"), 2)
    assert "must be the same in every process" in unseeded.output
