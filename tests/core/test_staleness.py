"""After a change under the same name, a used cache gives what an empty one gives."""

import pytest

from lightning_llm.text.tokenization.tokenizer import CORTEX_TEMPLATE, load_tokenizer
from tests.core.tasks import TASKS, TEXTS, batches, data_for, records_for
from tests.harness.tiny import write_jsonl


def other_bytes(task, folder):
    write_jsonl(folder / "a.jsonl", records_for(task, folder, [text.replace("one", "two") for text in TEXTS]))


def other_tokenizer(task, folder):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["three"])
    tokenizer.save_pretrained(folder / "tokenizer")


def other_template(task, folder):
    (folder / "tokenizer" / "chat_template.jinja").write_text(CORTEX_TEMPLATE.replace("role }}>", "role }}>So: "))


def other_length(task, folder):
    return {"max_clip_frames": 49} if task == "asr" else {"max_length": 12}


@pytest.mark.parametrize(
    ("task", "change"),
    [(task, change) for task in TASKS for change in (other_bytes, other_tokenizer, other_length)]
    + [(task, other_template) for task in ("sft", "dpo", "grpo")],
)
def test_a_change_under_the_same_name_never_meets_a_stale_cache(tmp_path, task, change):
    def epoch(cache, **settings):
        folders = {"tokenizer": tmp_path / "tokenizer", "cache_dir": tmp_path / cache}
        return batches(data_for(task, tmp_path / "a.jsonl", **folders, **settings))

    write_jsonl(tmp_path / "a.jsonl", records_for(task, tmp_path))
    load_tokenizer("bytes").save_pretrained(tmp_path / "tokenizer")
    before = epoch("used")
    settings = change(task, tmp_path) or {}
    assert epoch("used", **settings) == epoch("empty", **settings) != before


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"\xff" * len(data)])
def test_a_cache_in_which_every_file_is_damaged_is_rebuilt(tmp_path, task, damage):
    path = write_jsonl(tmp_path / "a.jsonl", records_for(task, tmp_path))
    expected = batches(data_for(task, path, cache_dir=tmp_path / "cache"))
    files = [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert any(file.suffix == ".arrow" for file in files)
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    assert batches(data_for(task, path, cache_dir=tmp_path / "cache")) == expected
