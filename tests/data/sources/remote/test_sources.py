"""Each kind of remote source, through its real client."""

import errno
import gzip
import io
import json
import logging
import os
import pickle
import signal
import threading
import time

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_llm import PackedTextDataset, PretrainModule, RotatingFiles, Source, UserError
from lightning_llm.data.secrets import redact, without_secrets
from lightning_llm.data.sources.remote import retry, web
from lightning_llm.data.sources.source import identity_of
from tests.harness.remote import disk_use
from tests.harness.tiny import LLAMA, check_same_weights, documents, ids_of

TEXTS = documents(60)


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), sink, row_group_size=7)
    return sink.getvalue()


FILES = {
    "data/a.jsonl": jsonl(TEXTS[:30]),
    "data/b.jsonl.gz": gzip.compress(jsonl(TEXTS[30:40]), mtime=0),
    "data/deep/c.parquet": parquet(TEXTS[40:]),
}
HUBS = {"hf": "hf://datasets/owner/name/", "ms": "ms://owner/name/"}


@pytest.fixture(autouse=True)
def in_this_process_without_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0)
    monkeypatch.setattr("lightning_llm.data.stream.Background", lambda call: None)


@pytest.fixture(params=["web", *HUBS])
def url_of(request, server):
    server.commit(FILES)
    return lambda name: HUBS.get(request.param, f"{server.url}/files/") + name


def tokens(files, **settings):
    batches = PackedTextDataset(files, "bytes", **{"max_length": 64, "shuffle": False, **settings})
    return [token for batch in batches for token in batch["input_ids"][0].tolist()]


def line(texts):
    return [token for text in texts for token in ids_of(text)]


def leftovers():
    cache = os.environ["LIGHTNING_LLM_CACHE"]
    return [
        path
        for path in fsspec.filesystem("file").find(cache)
        if "/entries/" in path or ("/leases/" in path and not path.endswith(".json"))
    ]


def test_files_are_read_as_they_are_and_fetched_once(url_of, server):
    for _ in range(2):
        assert tokens([url_of(name) for name in FILES], window_size=900) == line(TEXTS)
    assert server.downloads == dict.fromkeys(FILES, 1)


@pytest.mark.parametrize("hub", HUBS)
@pytest.mark.parametrize(
    ("pattern", "names"),
    [("", "a b c"), ("data", "a b c"), ("data/*.jsonl*", "a b"), ("**/*.parquet", "c"), ("data/de*", "c")],
)
def test_a_pattern_on_a_hub_means_what_it_does_on_disk(server, hub, pattern, names):
    server.commit(FILES | {".gitattributes": b"", ".hidden/x.jsonl": b"", "data/._a.jsonl": b""})
    assert [name.rpartition("/")[2][0] for name in RotatingFiles(HUBS[hub] + pattern).names] == names.split()


@pytest.mark.parametrize("hub", HUBS)
def test_a_listing_of_several_pages_is_whole_and_downloads_nothing(server, hub):
    server.commit({f"part-{number}.txt": b"x" for number in range(430 if hub == "ms" else 23)})
    files = RotatingFiles(HUBS[hub] + "*.txt")
    assert files.names == [HUBS[hub] + name for name in server.files]
    assert len(files) == len(server.files)
    assert not server.downloads


@pytest.mark.parametrize("hub", HUBS)
def test_a_revision_chooses_the_files(server, hub):
    old = server.commit({"a.jsonl": jsonl(["old"])})
    server.commit({"a.jsonl": jsonl(["new"])})
    assert tokens(Source(HUBS[hub], revision=old)) == ids_of("old")
    assert tokens(HUBS[hub]) == ids_of("new")


@pytest.mark.parametrize("hub", HUBS)
@pytest.mark.parametrize("name", ["../x.jsonl", "data/../../../x.jsonl", "/x.jsonl", "a\\..\\..\\x.jsonl"])
def test_a_listed_name_cannot_leave_the_cache(server, hub, name):
    server.commit({name: jsonl(["x"]), "a.jsonl": jsonl(["a"])})
    with pytest.raises(UserError, match="points outside"):
        tokens(HUBS[hub])
    assert not server.downloads


def test_s3_and_other_file_systems_are_read_and_their_files_stay(s3, tmp_path):
    for name, content in FILES.items():
        s3.put_object(Bucket="corpus", Key=name, Body=content)
        fsspec.filesystem("file", auto_mkdir=True).pipe(str(tmp_path / name), content)
    for folder in ("s3://corpus/data", f"file://{tmp_path}/data"):
        assert tokens(folder) == line(TEXTS)
        assert tokens(f"{folder}/*.jsonl") == tokens(f"{folder}/a.jsonl") == line(TEXTS[:30])
    assert {name: (tmp_path / name).read_bytes() for name in FILES} == FILES
    assert disk_use(tmp_path) == sum(map(len, FILES.values()))


def test_an_object_on_s3_that_changes_or_vanishes_is_named(s3):
    for name in ("a.txt", "b.txt"):
        s3.put_object(Bucket="corpus", Key=name, Body=b"one")
    first, second = RotatingFiles("s3://corpus/a.txt"), RotatingFiles("s3://corpus/b.txt")
    s3.put_object(Bucket="corpus", Key="a.txt", Body=b"two")
    s3.delete_object(Bucket="corpus", Key="b.txt")
    with pytest.raises(UserError, match=r"s3://corpus/a\.txt has changed"):
        first[0]
    with pytest.raises(UserError, match=r"s3://corpus/b\.txt is not there"):
        second[0]
    with pytest.raises(UserError, match="s3://corpus/none"):
        RotatingFiles("s3://corpus/none/*.txt")


CARD = b"""---
configs:
- config_name: small
  data_files:
  - split: train
    path: small/train-*
  - split: test
    path: small/test-*
- config_name: other
  data_files: other/*
---
"""


@pytest.mark.parametrize(("suffix", "write"), [("parquet", parquet), ("jsonl", jsonl)])
def test_a_hub_dataset_is_found_by_config_and_split_and_cut_at_max_records(server, suffix, write):
    parts = {"small/train-0": TEXTS[:20], "small/train-1": TEXTS[20:40], "small/train-2": TEXTS[40:50]}
    parts |= {"small/test-0": TEXTS[50:], "other/x": ["other"]}
    server.commit({"README.md": CARD} | {f"{name}.{suffix}": write(texts) for name, texts in parts.items()})
    assert tokens(Source("owner/name", config="small", max_records=25)) == line(TEXTS[:25])
    assert not server.downloads[f"small/train-2.{suffix}"]
    assert tokens(Source("owner/name", config="small")) == line(TEXTS[:50])
    assert tokens(Source("hf://datasets/owner/name", config="small", split="test")) == line(TEXTS[50:])
    with pytest.raises(UserError, match=r"has no split tset\. Did you mean test"):
        tokens(Source("owner/name", config="small", split="tset"))
    with pytest.raises(UserError, match=r"smal.*other"):
        tokens(Source("owner/name", config="smal"))


def test_a_hub_dataset_in_a_format_of_its_own_is_streamed(server):
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, pa.schema({"text": pa.string()})) as writer:
        writer.write_table(pa.table({"text": TEXTS}))
    server.commit({"README.md": b"", "train.arrow": sink.getvalue()})
    assert tokens(Source("owner/name", split="train")) == line(TEXTS)


@pytest.mark.parametrize("faults", [["cut"], [429], [503], ["corrupt"]], ids=str)
def test_a_fault_that_passes_is_survived(url_of, server, faults):
    if faults == ["corrupt"] and url_of("").startswith("http"):
        pytest.skip("this web server states no checksum")
    server.faults["data/a.jsonl"] = list(faults)
    assert tokens(url_of("data/a.jsonl")) == line(TEXTS[:30])
    assert not server.faults["data/a.jsonl"]


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_cut_transfer_resumes_where_the_server_allows_it(server, ignores_range):
    content = os.urandom(1 << 20)
    server.commit({"big.bin": content})
    server.faults["big.bin"], server.ignores_range = ["cut", "cut"], ignores_range
    assert RotatingFiles(server.urls())[0].read_bytes() == content
    assert server.ranges == ([] if ignores_range else [("big.bin", 1 << 19), ("big.bin", 3 << 18)])


def test_a_server_that_asks_for_a_pause_gets_it_and_pauses_double(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 60)
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": pauses.append}))
    monkeypatch.setenv("LIGHTNING_LLM_ATTEMPTS", "3")
    server.commit({"a.txt": b"a"})
    server.faults["a.txt"] = [429, 503, 503, 503]
    with pytest.raises(UserError, match=r"a\.txt could not be fetched: the server answered 503"):
        RotatingFiles(server.urls())[0]
    assert 1 <= pauses[0] <= 2
    assert 1 <= pauses[1] <= 2 <= pauses[2] <= 4
    assert leftovers() == []


@pytest.mark.parametrize("hub", HUBS)
def test_bytes_that_stay_corrupt_are_never_used(server, hub):
    server.commit(FILES)
    server.faults["data/a.jsonl"] = ["corrupt"] * 9
    with pytest.raises(UserError, match=r"data/a\.jsonl arrived 3 times with another size or checksum"):
        tokens(HUBS[hub] + "data/a.jsonl")
    assert leftovers() == []


@pytest.mark.parametrize("now", [{"other.txt": b""}, {"data/a.jsonl": FILES["data/a.jsonl"].swapcase()}])
def test_a_file_that_vanishes_or_changes_is_named_unless_the_hub_keeps_its_commit(url_of, server, now):
    files = RotatingFiles(url_of("data/a.jsonl"))
    server.commit(now)
    if url_of("").startswith("hf"):
        assert files[0].read_bytes() == FILES["data/a.jsonl"]
        return
    with pytest.raises(UserError, match=r"data/a\.jsonl.*(404|changed)"):
        files[0]
    assert leftovers() == []


def test_a_full_disk_is_explained_and_leaves_nothing(server, monkeypatch):
    def full(path, blocks, file):
        path.write_bytes(next(blocks)[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server.commit(FILES)
    monkeypatch.setattr(web, "append", full)
    with pytest.raises(UserError, match="cannot be written: No space left on device"):
        tokens(server.urls())
    assert max(server.downloads.values()) == 1
    assert leftovers() == []


def test_a_prepared_cache_is_read_with_the_network_gone(url_of, server, capsys):
    urls = [url_of(name) for name in FILES]
    tokens(urls)
    server.is_down = True
    assert tokens(urls) == line(TEXTS)
    assert "as they were last listed" in capsys.readouterr().err


def test_a_signed_url_works_is_never_shown_and_may_be_signed_anew(server, capsys, caplog):
    caplog.set_level(logging.INFO)
    server.commit(FILES)
    server.password, server.faults["data/a.jsonl"] = "first-secret", [503]
    assert tokens(server.urls("?X-Amz-Signature=first-secret")) == line(TEXTS)
    server.password = "second-secret"
    with pytest.raises(UserError, match="answered 403") as refusal:
        tokens(server.urls("?X-Amz-Signature=first-secret"))
    assert tokens(server.urls("?X-Amz-Signature=second-secret")) == line(TEXTS)
    assert server.downloads == dict.fromkeys(FILES, 1)
    stored = fsspec.filesystem("file").cat(os.environ["LIGHTNING_LLM_CACHE"], recursive=True, on_error="omit")
    shown = [str(refusal.value), *capsys.readouterr(), caplog.text, repr(Source(server.urls("?t=secret")[0]))]
    assert b"secret" not in pickle.dumps([stored, shown])
    assert refusal.value.__cause__ is None


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.jsonl?sig=1&b=2 failed", "https://host/a.jsonl failed"),
        ("https://host/a.jsonl?secret failed", "https://host/a.jsonl failed"),
        ("s3://key:secret@bucket/a", "s3://bucket/a"),
        ("https://token@host/a", "https://host/a"),
        ("Max retries with url: /a?X-Amz-Signature=1 (Caused", "Max retries with url: /a (Caused"),
        ("hf://datasets/o/n@main/part-?.jsonl", "hf://datasets/o/n@main/part-?.jsonl"),
        ("abfs://container@account/a", "abfs://container@account/a"),
    ],
)
def test_credentials_go_from_a_url_and_nothing_else_does(text, shown):
    assert redact(text) == shown


def test_settings_are_stored_without_tokens():
    settings = {"model_kwargs": {"token": "t", "dtype": "auto"}, "train": ["https://a/b?s=1"], "prompt": "why?a=b"}
    assert without_secrets(settings) == {
        "model_kwargs": {"dtype": "auto"},
        "train": ["https://a/b"],
        "prompt": "why?a=b",
    }


def test_a_model_and_its_tokenizer_load_by_modelscope_name_also_offline(server, tmp_path):
    original = PretrainModule(model_config=LLAMA)
    original.export(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"the same weights in another format")
    server.publish(tmp_path)
    assert PretrainModule("ms://owner/model").tokenizer.encode("a</s>") == [97, 256]
    assert not server.downloads["model.safetensors"]
    for server.is_down in (False, True):
        check_same_weights(PretrainModule("ms://owner/model").model.state_dict(), original.model.state_dict(), 0)
    assert (server.downloads["model.safetensors"], server.downloads["pytorch_model.bin"]) == (1, 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: "ms://owner", "not of the form"),
        (lambda: "hf://owner/name", "not of the form"),
        (lambda: "hf://datasets/owner/name/*.csv", "matches no data file"),
        (lambda: "wrong://a/b", "wrong"),
        (lambda: "http://127.0.0.1/*.jsonl", "list of the files' URLs"),
        (lambda: Source("s3://a/b", revision="main"), "only an hf:// or ms:// source has a revision"),
        (lambda: Source("a.jsonl", max_records=3), "give it a quota"),
    ],
)
def test_a_source_that_cannot_work_is_explained(server, source, message):
    server.commit(FILES)
    with pytest.raises(UserError, match=message):
        tokens(source())


@pytest.mark.parametrize(
    ("url", "is_the_same_file"),
    [
        ("https://host/data.jsonl?split={}", False),
        ("https://host/data.jsonl?shard={}&X-Amz-Signature=s", False),
        ("https://host/data.jsonl?key={}", False),
        ("https://host/data.jsonl?{}", False),
        ("https://host/download?token={}", False),
        ("https://host/data.jsonl?token={}", True),
        ("https://host/data.jsonl?sv=1&se={0}&sp=r&sig={0}", True),
        ("https://host/data.jsonl?OSSAccessKeyId={0}&Expires={0}&Signature={0}", True),
    ],
)
def test_only_a_signature_is_left_out_of_what_names_a_file(url, is_the_same_file):
    assert (identity_of(Source(url.format("a"))) == identity_of(Source(url.format("b")))) is is_the_same_file


def test_ctrl_c_does_not_wait_for_a_download(server):
    server.commit({"slow.jsonl": jsonl(TEXTS)})
    server.faults["slow.jsonl"] = [2.0]
    batches = PackedTextDataset(server.urls()[0], "bytes")
    threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        next(iter(batches))
    signal.signal(signal.SIGINT, previous)
    assert not server.downloads["slow.jsonl"]
    # The server outlives this test, and must not count the download in the next.
    while not server.downloads["slow.jsonl"]:
        time.sleep(0.05)
