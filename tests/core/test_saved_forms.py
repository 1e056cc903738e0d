"""For every task, a file as people save it trains as the clean one does, and a bad one is explained."""

import csv
import gzip
import io
import json
import os
import re

import pyarrow as pa
import pytest
from pyarrow import parquet

from lightning_llm import Source, UserError
from tests.core.tasks import TASKS, TEXTS, batches, data_for, records_for
from tests.harness.tiny import write_jsonl

each_task = pytest.mark.parametrize("task", TASKS)


def lines(records, end="\n", **options):
    return "".join(json.dumps(record, ensure_ascii=False, **options) + end for record in records)


def table(records, above="", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return above + text.getvalue()


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), data := io.BytesIO())
    return data.getvalue()


def shouted(records):
    return [{f" {name.upper()} ": value for name, value in record.items()} for record in records]


FORMS = {
    "mark.jsonl": lambda records: lines(records).encode("utf-8-sig"),
    "windows.jsonl": lambda records: lines(records, "\r\n").encode("utf-16"),
    "blank lines, CR and no final newline.jsonl": lambda records: lines(records, "\r\r").strip().encode(),
    "array.jsonl": lambda records: json.dumps(records).encode(),
    "lines.JSON": lambda records: lines(records).encode(),
    "语料 [1] pretty.json": lambda records: lines(records, indent=2).encode(),
    "keys.jsonl": lambda records: lines(shouted(records)).encode(),
    "extra fields.jsonl": lambda records: lines({"id": 1, "meta": {"a": [None]}} | r for r in records).encode(),
    "number.jsonl": lambda records: lines(records).replace('"10"', "10").encode(),
    "excel.CSV": lambda records: table(records, "My data\r\n\r\n", delimiter=";").encode("utf-8-sig"),
    "quoted.tsv": lambda records: table(shouted(records), delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "keys.Parquet": lambda records: as_parquet(shouted(records)),
    os.fsdecode("语料".encode("gbk")) + ".jsonl": lambda records: lines(records).encode(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """By task: its records, and their batches."""
    folder, found = tmp_path_factory.mktemp("clean"), {}
    for task in TASKS:
        records = records_for(task, folder)
        data = data_for(task, write_jsonl(folder / f"{task}.jsonl", records), cache_dir=folder / "cache")
        assert not data.report()["dropped"]
        found[task] = records, batches(data)
    return found


@each_task
@pytest.mark.parametrize("name", FORMS, ids=ascii)
def test_a_file_as_people_save_it_gives_the_batches_of_the_clean_one(tmp_path, clean, task, name):
    records, expected = clean[task]
    (tmp_path / name).write_bytes(FORMS[name](records))
    assert batches(data_for(task, tmp_path / name)) == expected


@each_task
def test_raw_unicode_line_ends_are_part_of_their_string(tmp_path, task):
    records = records_for(task, tmp_path, ["a\u2028b", "c\x85d"])
    (tmp_path / "raw.jsonl").write_bytes(lines(records).encode())
    escaped = write_jsonl(tmp_path / "escaped.jsonl", records)
    assert batches(data_for(task, tmp_path / "raw.jsonl")) == batches(data_for(task, escaped))


@each_task
@pytest.mark.parametrize("path", ["~/my data", "~\\my data\\a.jsonl", "~/my data/*.*"])
def test_what_lies_beside_the_data_is_passed_over(tmp_path, monkeypatch, clean, task, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = write_jsonl(tmp_path / "my data" / "a.jsonl", clean[task][0]).parent
    for name in (".DS_Store", "._a.jsonl", "README.md", "README.txt", "~$a.csv"):
        (folder / name).write_text("Not data.")
    assert batches(data_for(task, path)) == clean[task][1]


@each_task
@pytest.mark.parametrize("encoding", ["gb18030", "shift_jis", "euc_kr"])
def test_another_encoding_works_with_the_option_and_is_refused_without(tmp_path, clean, task, encoding):
    path = tmp_path / "a.jsonl"
    path.write_bytes(lines(clean[task][0]).encode(encoding))
    assert batches(data_for(task, Source(path, encoding=encoding))) == clean[task][1]
    with pytest.raises(UserError, match=r"a\.jsonl is not utf-8 text\. Set encoding"):
        batches(data_for(task, path))


@each_task
def test_bad_lines_are_skipped_counted_and_named_up_to_max_bad_fraction(tmp_path, clean, task):
    records, expected = clean[task]
    line = json.dumps(records[0] | {list(records[0])[-1]: "X"})
    bad = {
        "broken JSON": line[:-3],
        "null text": line.replace('"X"', "null"),
        "lone surrogate": line.replace('"X"', '"\\ud83d"'),
        "single quotes": line.replace('"', "'"),
        "number too large": line.replace('"X"', "123456789012345678901234567890"),
    }
    path = tmp_path / "a.jsonl"
    path.write_bytes((lines(records) + "\n".join(bad.values())).encode())
    report = (data := data_for(task, path, max_bad_fraction=0.7)).report()
    assert report["dropped"] == dict.fromkeys(bad, 1)
    places = [report["examples"][reason][0].partition(": ")[0] for reason in bad]
    assert places == [f"{path}:{len(TEXTS) + number}" for number in range(1, 6)]
    assert batches(data) == expected
    with pytest.raises(UserError, match=r"a\.jsonl:\d: .*max_bad_fraction"):
        batches(data_for(task, path))


@each_task
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"id": 1, "body": "x"}', "found id, body"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.json", b"<html><body>404</body></html>", "HTML page"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n', mtime=0)[:-9], "cut or corrupt gzip"),
        ("a.parquet", as_parquet([{"text": "a"}])[:-9], "cut or corrupt Parquet"),
    ],
    ids=["field", "lfs", "html", "gzip", "parquet"],
)
def test_a_file_that_is_not_the_data_is_refused_by_name_and_cause(tmp_path, task, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{cause}"):
        batches(data_for(task, tmp_path / name))


SUITS = {"pretrain": {"pretrain", "mlm"}, "sft": {"sft", "grpo"}, "dpo": {"dpo", "grpo"}, "asr": {"asr"}}


@pytest.mark.parametrize(
    ("task", "meant_for"), [(task, other) for other, suited in SUITS.items() for task in TASKS if task not in suited]
)
def test_a_file_for_another_task_is_told_where_it_belongs(tmp_path, clean, task, meant_for):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .* for .*{TASKS[meant_for][0].__name__}"):
        batches(data_for(task, write_jsonl(tmp_path / "a.jsonl", clean[meant_for][0])))


def test_ids_are_found_under_a_key_in_any_case(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"Input_IDs ": [1, 2, 256]}])
    assert batches(data_for("pretrain", path))[0]["input_ids"] == [[1, 2, 256]]


def test_audio_that_is_a_git_lfs_pointer_is_named(tmp_path):
    records = records_for("asr", tmp_path, ["go"])
    (tmp_path / "0.wav").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=r"0\.wav: it is a Git LFS pointer"):
        batches(data_for("asr", write_jsonl(tmp_path / "a.jsonl", records)))


@pytest.mark.parametrize(
    ("limit", "low", "high"),
    [("max_record_size", "1MB", "3MB"), ("max_compression_ratio", 9, 9999), ("max_nesting", 2, 3)],
)
def test_each_source_has_its_own_limits_which_no_cache_gets_round(tmp_path, limit, low, high):
    other, path = write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "b.jsonl.gz"
    path.write_bytes(gzip.compress(lines([{"text": "b", "extra": [["x" * 2_000_000]]}]).encode()))
    assert data_for("pretrain", [Source(other, **{limit: low}), Source(path, **{limit: high})]).report()["tokens"] == 4
    with pytest.raises(UserError, match=f"raise {limit}"):
        data_for("pretrain", Source(path, **{limit: low})).report()


def test_max_bad_fraction_is_a_share_of_records_also_where_they_are_joined_into_chunks(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*map(str, range(199)), {"text": None}])
    report = data_for("mlm", path, max_length=512).report()
    assert (report["records_kept"], report["records_before_joining"]) == (2, 200)
    with pytest.raises(UserError, match="1 of 200 records"):
        data_for("mlm", path, max_length=8, max_bad_fraction=0.001).report()
