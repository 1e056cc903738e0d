import gzip
import json
import subprocess
import sys

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.formats import ReadOptions, file_kind, is_data_file, open_reader
from lightning_llm.errors import UserError

RECORDS = [{"text": f"document {number}"} for number in range(300)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
NAMES = ["a.jsonl", "a.txt", "a.parquet", "a.npy", "a.pkl", "a.json.gz", "a.txt.zst"]
compressions = pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])


def test_a_folder_listing_keeps_data_and_leaves_paperwork():
    data = ["a.JSONL", "c4.00001.json.GZ", "语料 [1].txt.zst", "x/b.parquet", "license_plates.jsonl", "ids.npy"]
    other = [".DS_Store", "x/._a.jsonl", "README.txt", "readme_zh.txt", "LICENSE.txt", "a.md", "a.gz", "a.parquet.gz"]
    assert [name for name in data + other if is_data_file(name)] == data


def test_the_kind_is_the_extensions_that_matter():
    assert [file_kind(name) for name in ("v1.2/A.b.JSON.Gz", "a.txt", "v1.2/a")] == [".json.gz", ".txt", ""]


def test_an_unknown_extension_lists_the_known_ones(values):
    with pytest.raises(UserError, match=r"a\.docx.*\.jsonl.*\.parquet"):
        values("a.docx", b"")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt cannot be read"):
        open_reader(tmp_path / "gone", "a.txt", ReadOptions())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\n<!DOCTYPE html><p>404", "HTML"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied', "HTML"),
    ],
)
def test_a_stand_in_for_the_data_is_named(values, name, data, cause):
    with pytest.raises(UserError, match=f"{name} is .*{cause}"):
        values(name, data)


@compressions
def test_every_member_of_a_compressed_file_is_read(values, suffix, compress):
    members = compress(LINES[:1001]) + compress(b"") + compress(LINES[1001:])
    assert values(f"a.jsonl{suffix}", members) == RECORDS


def test_zeros_may_follow_gzip_but_not_zstd_as_for_their_own_programs(values):
    assert values("a.jsonl.gz", gzip.compress(LINES) + bytes(3000)) == RECORDS
    with pytest.raises(UserError, match="cut or corrupt"):
        values("a.jsonl.zst", zstandard.compress(LINES) + bytes(3000))


def test_zstd_with_a_long_window_is_read(values):
    stream = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=28))
    packer = stream.compressobj()
    assert values("a.jsonl.zst", packer.compress(LINES) + packer.flush()) == RECORDS


@compressions
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_compressed_file_is_refused(values, suffix, compress, kept):
    with pytest.raises(UserError, match="cut or corrupt"):
        values(f"a.jsonl{suffix}", compress(LINES)[:kept])


@compressions
def test_a_decompression_bomb_is_refused_by_the_option_that_allows_it(values, suffix, compress):
    bomb = compress(b"a" * 5_000_000)
    with pytest.raises(UserError, match="max_compression_ratio"):
        values(f"a.txt{suffix}", bomb, max_compression_ratio=100)
    assert values(f"a.txt{suffix}", bomb, max_compression_ratio=100_000) == ["a" * 5_000_000 + "\n"]


def test_a_bomb_is_refused_before_it_has_expanded_far(values):
    with pytest.raises(UserError, match="max_compression_ratio"):
        values("a.txt.gz", gzip.compress(b"a" * 10**7) * 100, max_compression_ratio=500, max_record_size=10**7)


@pytest.mark.parametrize("size", [2000, 3_000_000])
@pytest.mark.parametrize(
    ("name", "start", "unit", "end"),
    [("a.jsonl", b'{"a":"', b"a", b'"}\n'), ("a.json", b'["', b"a", b'"]'), ("a.txt", b"", b"a\n", b"")],
)
def test_a_record_past_the_size_limit_is_refused_by_name(values, name, start, unit, end, size):
    with pytest.raises(UserError, match="max_record_size"):
        values(name, start + unit * size + end, max_record_size=1000)


@pytest.mark.parametrize("name", NAMES)
@given(data=st.binary(max_size=80), start=st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b\x08", b"\x93NUMPY\x01\0"]))
def test_any_bytes_give_records_or_our_own_error(reader_of, name, start, data):
    try:
        shards = {record.shard for record in reader_of(name, start + data).records(2)}
    except UserError as error:
        message = str(error)
    else:
        message = name
        assert shards <= {0, 1}
    assert message.startswith(name)


def test_importing_the_readers_loads_no_heavy_library():
    code = "import sys, lightning_llm.data.formats; print({'torch', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
