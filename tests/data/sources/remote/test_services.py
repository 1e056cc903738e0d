"""What the real services do, as their documentation and their clients' source tell it."""

import io
import json
import time
import zipfile
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest
import requests
from huggingface_hub import HfFileSystem, constants
from PIL import Image

from lightning_llm import PretrainDataModule, RotatingFiles, Source, UserError
from lightning_llm.data.sources.remote import retry
from lightning_llm.data.sources.remote.models import model_folder
from tests.data.sources.remote.test_sources import FILES, HUBS, TEXTS, jsonl, line, tokens

CSV_CARD = b"---\nconfigs:\n- config_name: default\n  data_files: '*.csv'\n  sep: '~'\n---\n"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=taken.append))
    monkeypatch.setattr("lightning_llm.data.stream.Background", lambda call: None)
    return taken


def test_the_hubs_rate_limit_is_waited_out_for_several_windows(server, pauses):
    server.commit(FILES)
    server.limited_calls = 4
    assert tokens(HUBS["hf"]) == line(TEXTS)
    assert len(pauses) == 4
    assert all(280 < pause < 300 for pause in pauses)


def refusal(headers):
    response = requests.Response()
    response.status_code = 429
    response.headers.update(headers)
    raise requests.HTTPError(response=response)


@pytest.mark.parametrize(
    ("headers", "first"),
    [
        ({}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "200"}, 200),
        ({"ratelimit": '"day";r=9;t=50000, "api";r=0;t=120'}, 120),
    ],
)
def test_a_limit_that_never_lifts_ends_the_run_after_half_an_hour(pauses, headers, first):
    with pytest.raises(UserError, match="the server answered 429"):
        retry.with_retries("a", lambda: refusal(headers))
    assert first < pauses[0] <= first + 1
    assert 1500 < sum(pauses) <= 1800


def test_a_pause_may_be_asked_for_until_a_date(pauses):
    with pytest.raises(UserError):
        retry.with_retries("a", lambda: refusal({"Retry-After": formatdate(time.time() + 1000, usegmt=True)}))
    assert pauses == [pytest.approx(1000, abs=100)]


@pytest.mark.parametrize(
    "source",
    [HUBS["hf"] + "*.jsonl", Source("owner/name", split="train"), Source("owner/name", split="train", max_records=99)],
)
def test_a_machine_that_is_given_the_listing_fetches_whole_files_with_no_call_to_the_api(server, tmp_path, source):
    tables = {f"{n}.csv": "\n".join(["id~text", *(f"1~{t}" for t in TEXTS[30 * n :][:30])]).encode() for n in (0, 1)}
    server.commit({"README.md": CSV_CARD, "a.jsonl": jsonl(TEXTS), **tables})
    first, second = (PretrainDataModule(source, tokenizer="bytes", cache_dir=tmp_path / name) for name in "12")
    first.data_pipeline.splits.listing("train", None)
    second.data_pipeline.start_over(first.data_pipeline.splits.pins)
    HfFileSystem.clear_instance_cache()
    server.requests.clear()
    assert second.report()["tokens"] == len(line(TEXTS))
    assert [path for path in server.requests if path.startswith("/api/")] == []


def test_a_file_that_datasets_converts_is_verified_first(server):
    server.commit({"README.md": CSV_CARD, "a.csv": b"text\nabc\n"})
    files = RotatingFiles(Source("owner/name", split="train"))
    server.faults["a.csv"] = ["corrupt"] * 9
    with pytest.raises(UserError, match="another size or checksum"):
        files[0]


def test_a_dataset_of_zipped_files_gives_the_text_of_its_metadata(server):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for number in range(3):
            with archive.open(f"{number}.png", "w") as member:
                Image.new("RGB", (8, 8)).save(member, "PNG")
        rows = [json.dumps({"file_name": f"{number}.png", "text": TEXTS[number]}) for number in range(3)]
        archive.writestr("metadata.jsonl", "\n".join(rows))
    server.commit({"README.md": b"", "train/data.zip": content.getvalue()})
    assert tokens(Source("owner/name", split="train")) == line(TEXTS[:3])


def test_a_dataset_of_loose_files_is_refused_with_the_way_out(server):
    server.commit({"README.md": b"", "train/a.wav": b"x", "train/b.wav": b"y"})
    with pytest.raises(UserError, match="give its metadata file"):
        tokens(Source("owner/name", split="train"))


@pytest.mark.parametrize(
    ("source", "message"),
    [("hf://datasets/owner/unknown", "401. Check its name"), (Source(HUBS["hf"], revision="v9"), "404.*revision")],
)
def test_a_wrong_name_on_the_hub_is_explained_at_once(server, pauses, source, message):
    server.commit(FILES)
    with pytest.raises(UserError, match=message):
        tokens(source)
    assert not pauses


def test_offline_mode_is_not_waited_out(server, pauses, monkeypatch):
    server.commit(FILES)
    files = RotatingFiles(HUBS["hf"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        files[0]
    assert not pauses


@pytest.mark.parametrize("faults", [["in the body"], [403] * 4], ids=str)
def test_a_page_that_fails_does_not_cut_or_end_a_listing_on_modelscope(server, monkeypatch, faults):
    monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_RETRY_MAX_DELAY_SECONDS", 0)
    server.commit({f"{number}.txt": b"x" for number in range(230)})
    server.page_faults = list(faults)
    assert len(RotatingFiles(HUBS["ms"])) == 230


def test_only_the_folder_that_is_named_is_listed_on_modelscope(server):
    server.commit({f"other/{number}.txt": b"x" for number in range(900)} | FILES)
    assert len(RotatingFiles(HUBS["ms"] + "data/*.jsonl*")) == 2
    assert len(server.requests) == 1


def test_machines_with_one_home_folder_do_not_lock_each_other_out_of_modelscope(server, tmp_path, monkeypatch):
    from modelscope_hub import HubApi

    monkeypatch.setattr(HubApi()._config, "cache_dir", tmp_path)
    server.commit(FILES)
    assert tokens(HUBS["ms"]) == line(TEXTS)
    assert not list(tmp_path.rglob("*.lock"))


def test_a_model_on_modelscope_brings_all_its_templates_and_its_weights_once(server):
    needed = {"config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"}
    server.commit(dict.fromkeys([*needed, "consolidated.safetensors", "onnx/config.json"], b"x"))
    folder = model_folder("ms://owner/model")
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")} == needed


def test_a_web_server_that_names_no_version_never_leaves_a_stale_copy(server):
    server.omits_etag = True
    for text in ("one", "two"):
        server.commit({"a.jsonl": jsonl([text])})
        assert tokens(server.urls()) == line([text])


@pytest.mark.parametrize("encrypted", "ab")
def test_whether_an_etag_is_an_md5_is_decided_for_each_object(s3, encrypted):
    """moto gives every object its MD5, so both get the ETag of other content, as S3 gives an encrypted one."""
    from moto.s3.models import s3_backends

    for name in "ab":
        encryption = {"ServerSideEncryption": "aws:kms"} if name == encrypted else {}
        s3.put_object(Bucket="corpus", Key=f"{name}.txt", Body=b"text", **encryption)
        s3_backends["123456789012"]["aws"].get_object("corpus", f"{name}.txt")._etag = name * 32
    files = RotatingFiles("s3://corpus")
    assert files["ab".index(encrypted)].read_bytes() == b"text"
    with pytest.raises(UserError, match="another size or checksum"):
        files["ba".index(encrypted)]


def test_an_object_needs_no_listing_and_a_glob_lists_only_its_prefix(s3, monkeypatch):
    from s3fs import S3FileSystem

    for name in ("part-1.txt", "other.txt"):
        s3.put_object(Bucket="corpus", Key=name, Body=b"text")
    prefixes, listing = [], S3FileSystem._iterdir
    monkeypatch.setattr(S3FileSystem, "_iterdir", lambda *a, **k: prefixes.append(k["prefix"]) or listing(*a, **k))
    assert RotatingFiles("s3://corpus/other.txt")[0].read_bytes() == b"text"
    assert RotatingFiles("s3://corpus/part-*.txt").names == ["s3://corpus/part-1.txt"]
    assert prefixes == ["part-"]


def test_a_file_system_that_writes_times_in_two_ways_shows_no_false_change(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a.txt", b"one")
    first, second = (RotatingFiles(f"memory://{tmp_path}", cache_dir=tmp_path / name) for name in "12")
    assert first[0].read_bytes() == b"one"
    memory.pipe(f"{tmp_path}/a.txt", b"two")
    with pytest.raises(UserError, match="has changed"):
        second[0]
