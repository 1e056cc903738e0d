import os
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm import Source, UserError
from lightning_llm.data.formats import is_data_file
from lightning_llm.data.sizes import format_size, parse_size
from lightning_llm.data.sources.local import list_local
from lightning_llm.data.sources.source import distinct, identity_of, is_remote, short_name


@pytest.fixture
def folder(tmp_path):
    names = ["notes.md", "README.txt", "~$p.csv", "dataset_info.json"]
    names += ["p-10.jsonl", "p-9.JSONL", "深/a b.txt", "README.md", ".DS_Store", "._p-9.jsonl", ".git/x.json", "x.png"]
    for name in names:
        path = tmp_path / "data [v2]" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    return tmp_path / "data [v2]"


def names(path):
    return [Path(file.name).name for file in list_local(str(path), is_data_file)]


def test_a_folder_gives_its_data_files_in_natural_order(folder):
    assert names(folder) == ["p-9.JSONL", "p-10.jsonl", "a b.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("p-*", ["p-9.JSONL", "p-10.jsonl"]),
        ("**/*.txt", ["a b.txt"]),
        ("深\\a b.txt", ["a b.txt"]),
        ("*.md", ["notes.md"]),
        ("**/README.md", ["README.md"]),
    ],
)
def test_patterns_work_below_a_folder_with_brackets(folder, pattern, expected):
    assert names(f"{folder}/{pattern}") == expected


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    assert names("~/*.jsonl") == ["p-10.jsonl"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.jsonl", "gone.jsonl' does not exist"),
        ("*.parquet", r"\*.parquet matches no data file"),
        ("empty", "holds no"),
    ],
)
def test_a_path_that_gives_nothing_is_named(folder, path, message):
    (folder / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        names(folder / path)


def test_sources_get_distinct_labels():
    sources = [Source("a/zh"), Source("b/en/*.txt"), Source("c/en.jsonl.gz"), Source("d", name="books")]
    assert distinct([short_name(source) for source in sources]) == ["zh", "en-2", "en-3", "books"]


@pytest.mark.parametrize(
    ("text", "size"), [("50GB", 50e9), ("50 gb", 50e9), ("1.5 GiB", 1.5 * 2**30), ("1_000", 1000), (7, 7), ("2M", 2e6)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size("window_size", text) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "big", "5 parsecs"])
def test_a_wrong_size_is_refused_by_name(text):
    with pytest.raises(UserError, match="window_size"):
        parse_size("window_size", text)


def test_sizes_are_shown_in_three_digits():
    assert [format_size(size) for size in (12, 3_140_000_000, 999_600)] == ["12 B", "3.14 GB", "1 MB"]


def test_a_name_that_only_begins_with_a_tilde_is_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~old.jsonl").touch()
    assert names("~old.jsonl") == ["~old.jsonl"]


def test_a_link_back_to_its_folder_repeats_no_file_and_a_pipe_is_not_waited_for(tmp_path):
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "again").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert names(tmp_path) == ["a.jsonl"]
    with pytest.raises(UserError, match="is a pipe"):
        names(tmp_path / "pipe.jsonl")


@given(st.text("0123456789_.,e+- kMGiB\n٣²", max_size=12) | st.sampled_from(["9" * 400, "1e999"]))
def test_any_text_is_a_size_or_is_refused(text):
    with suppress(UserError):
        assert parse_size("cache_limit", text) > 0


@given(
    st.lists(st.sampled_from([*"a~*?[]!\\:@#%\0\udcff 语", "a/", "://", "http", "x" * 300]), max_size=6).map("".join)
)
def test_any_path_gives_files_or_is_refused(tmp_path_factory, path):
    with suppress(UserError), chdir(tmp_path_factory.getbasetemp()):
        source = Source(f"nowhere/{path}" if path.startswith(("*", "\\", "~")) else path)
        assert short_name(source).isprintable()
        assert identity_of(source)
        assert is_remote(source) or list_local(source.path, is_data_file)
