"""A cache is used when it is right, and never when it is stale or damaged."""

import errno
import fcntl
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from lightning_llm import UserError
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.data.prefetch import Background
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import documents, ids_of, write_jsonl


@pytest.fixture
def corpus_of(tmp_path):
    def make(path, tokenizer="bytes", window_size=10**6):
        options = CorpusOptions(0, False, True, window_size, tmp_path / "cache", 0.5)
        return Corpus.of(path, DocumentEncoder(load_tokenizer(tokenizer), True), options, tmp_path / "state")

    return make


def contents(corpus):
    windows = [opened.window for opened in corpus.epoch()]
    return [window.columns(record)["input_ids"].tolist() for window in windows for record in range(len(window))]


def forbid_encoding(monkeypatch):
    monkeypatch.setattr(DocumentEncoder, "encode", lambda *_: pytest.fail("the cache was not used"))


def entries(tmp_path):
    return sorted((tmp_path / "cache").rglob("*.arrow"))


def test_a_copy_of_a_file_is_not_prepared_again_and_is_reported_under_its_own_name(tmp_path, corpus_of, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", ["one", {"text": None}, "two"])
    contents(corpus_of(path))
    forbid_encoding(monkeypatch)
    copy = corpus_of(shutil.copy(path, tmp_path / "b.jsonl"))
    assert contents(copy) == [ids_of("one"), ids_of("two")]
    assert copy.open(WindowStart()).stats["b"].examples == {"null text": [f"{tmp_path}/b.jsonl:2: null text"]}


def test_other_bytes_of_the_same_size_and_time_are_prepared_again(tmp_path, corpus_of):
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    before = path.stat()
    contents(corpus_of(path))
    write_jsonl(path, ["two"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(corpus_of(path)) == [ids_of("two")]


def test_another_tokenizer_is_prepared_again(tmp_path, corpus_of):
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    contents(corpus_of(path))
    grown = load_tokenizer("bytes")
    grown.add_tokens(["one"])
    assert contents(corpus_of(path, grown)) == [[267, 256]]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b.replace(b"o\0n\0", b"x\0n\0")]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, corpus_of, damage):
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    contents(corpus_of(path))
    (entry,) = entries(tmp_path)
    assert damage(entry.read_bytes()) != entry.read_bytes()
    entry.write_bytes(damage(entry.read_bytes()))
    assert contents(corpus_of(path)) == [ids_of("one")]


def test_a_file_that_changes_during_a_run_stops_it_and_leaves_no_entry(tmp_path, corpus_of):
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", ["one"]))
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was in use"):
        contents(corpus)
    assert entries(tmp_path) == []


def test_a_cache_that_cannot_be_written_is_named(tmp_path, corpus_of):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(UserError, match="set cache_dir to another folder"):
        contents(corpus_of(write_jsonl(tmp_path / "a.jsonl", ["one"])))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_works(tmp_path, corpus_of, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert contents(corpus_of(write_jsonl(tmp_path / "a.jsonl", ["one"]))) == [ids_of("one")]


def test_only_the_window_that_is_opened_is_prepared(tmp_path, corpus_of):
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", documents(400)), window_size=2000)
    opened = corpus.open(WindowStart())
    assert len(entries(tmp_path)) <= 8
    assert 0 < len(opened.window) < 60


def test_a_background_process_gets_the_next_window_ready(tmp_path, corpus_of, monkeypatch):
    texts = documents(100)
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", texts), window_size=3000)
    first = corpus.open(WindowStart())
    Background(partial(corpus.open, first.following)).wait()
    forbid_encoding(monkeypatch)
    assert contents(corpus) == [ids_of(text) for text in texts]


def test_a_demo_file_that_a_slower_rank_puts_in_place_again_has_not_changed(corpus_of):
    corpus = corpus_of("demo://text", window_size=10**7)
    (file,) = corpus.shards[0].files
    os.utime(file.path, ns=(file.modified + 10**9,) * 2)
    with Path(file.path).open("rb") as lines:
        assert corpus.open(WindowStart()).stats["text"].records_read == len(list(lines))
