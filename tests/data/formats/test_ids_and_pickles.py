import gzip
import io
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm.data.formats import flat_ids, pickles
from lightning_llm.errors import UserError

EOS = 2
PAIRS = [{"chosen": [1, 300, 70_000], "rejected": [], "note": "é", "score": 0.5, "ok": None}, [4, 5], "text"]
# 46, 101 and 40 are the opcodes STOP, APPENDS and MARK.
id_lists = st.lists(st.sampled_from([EOS, EOS, 0, 46, 101, 40, 300, 70_000, -1, 2**31, 2**63 - 1]), max_size=40)


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def split_after_eos(ids):
    ends = [index + 1 for index, value in enumerate(ids) if value == EOS or index == len(ids) - 1]
    return [(start + 1, ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


@given(
    ids=id_lists, count=st.integers(1, 6), protocol=st.integers(0, 5), compress=st.sampled_from([bytes, gzip.compress])
)
def test_flat_ids_split_after_each_separator(reader_of, sharded, ids, count, protocol, compress):
    for name, data in {"a.npy": npy(np.array(ids, np.int64)), "a.pkl": pickle.dumps(ids, protocol)}.items():
        assert sharded(reader_of(name, compress(data), separator=EOS), count, 17) == split_after_eos(ids)


@given(ids=id_lists, count=st.integers(1, 9))
def test_a_long_run_is_cut_alike_for_any_shards(reader_of, sharded, ids, count):
    with mock.patch.object(flat_ids, "BLOCK", 4):
        reader = reader_of("a.npy", npy(np.array(ids, np.int64)), separator=EOS)
        found = sharded(reader, count)
        assert found == sharded(reader, 1)
    assert [value for _, document in found for value in document] == ids
    assert all(len(document) <= 8 and EOS not in document[:-1] for _, document in found)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_long_flat_pickle_streams_the_documents_of_its_npy(reader_of, sharded, protocol, monkeypatch):
    monkeypatch.setattr(flat_ids, "BLOCK", 4096)
    monkeypatch.setattr(pickles, "BLOCK", 4096)
    monkeypatch.delattr(pickles, "_PlainUnpickler")
    ids = np.random.default_rng(0).integers(0, 3000, 60_001)
    found = sharded(reader_of("a.pkl", pickle.dumps(ids.tolist(), protocol), separator=EOS), 3, 5000)
    assert found == sharded(reader_of("a.npy", npy(ids), separator=EOS), 1)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "u4", "i4", "u8"])
def test_any_integer_type_is_read(reader_of, sharded, dtype):
    data = npy(np.array([7, EOS, 200], dtype))
    assert sharded(reader_of("a.npy", data, separator=EOS), 2) == [(1, [7, EOS]), (3, [200])]
    assert sharded(reader_of("a.npy", data, separator=70_000), 2) == [(1, [7, EOS, 200])]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (npy(np.array([[1], None], object), allow_pickle=True), "array of object"),
        (npy(np.zeros(3)), "array of float64"),
        (npy(np.zeros((2, 2), int)), r"shape \(2, 2\)"),
        (npy(np.arange(9))[:-1], "cut"),
        (gzip.compress(npy(np.arange(9))[:-1]), "cut"),
        (npy(np.arange(9)) * 2, "more than one array"),
    ],
    ids=range(6),
)
def test_an_npy_that_is_not_flat_ids_is_refused(values, data, cause):
    with pytest.raises(UserError, match=cause):
        values("a.npy", data)


@pytest.mark.parametrize("protocol", range(6))
def test_a_list_of_plain_values_gives_its_items(reader_of, sharded, protocol):
    assert sharded(reader_of("a.pkl", pickle.dumps(PAIRS * 2, protocol)), 4) == list(enumerate(PAIRS * 2, 1))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("before", [[], [1, 2]])
def test_a_pickle_runs_no_code(values, tmp_path, protocol, before):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(UserError, match=r"a\.pkl"):
        values("a.pkl", pickle.dumps([*before, Payload()], protocol))
    assert not (tmp_path / "ran").exists()


def laughs():
    value = ["ha"]
    for _ in range(60):
        value = [value, value]
    return pickle.dumps(value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02]r\xff\xff\xff\x7f.", "memo index"),
        (b"\x80\x04]\x8d" + (2**50).to_bytes(8, "little") + b"a.", "cut or corrupt"),
        (b"\x80\x02]q\x00h\x00a.", "contains itself"),
        (b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", "nested"),
        (b"\x80\x02]NQa.", "BINPERSID"),
        (laughs(), "max_record_size"),
        (pickle.dumps([list(range(20_000))] * 20_000), "max_compression_ratio"),
        (pickle.dumps({"ids": [1]}), "holds a dict"),
        (pickle.dumps([1, 2**70]), "64 bits"),
        (pickle.dumps(list(range(500)))[:-3], "cut"),
        (pickle.dumps(PAIRS)[:-3], "cut"),
        (pickle.dumps([1, 2]) * 2, "more than one pickle"),
    ],
    ids=range(12),
)
def test_a_hostile_or_damaged_pickle_is_refused(values, data, cause):
    with pytest.raises(UserError, match=cause):
        values("a.pkl", data)


@settings(max_examples=300)
@given(
    items=st.sampled_from([PAIRS, [1, 300, 70_000, 2**40]]),
    protocol=st.integers(0, 5),
    changes=st.dictionaries(st.integers(0, 200), st.integers(0, 255), min_size=1, max_size=3),
)
def test_a_mutated_file_gives_records_or_our_own_error(reader_of, items, protocol, changes):
    for name, clean in {"a.pkl": pickle.dumps(items, protocol), "a.npy": npy(np.arange(4))}.items():
        data = bytearray(clean)
        for index, byte in changes.items():
            data[index % len(data)] = byte
        try:
            positions = [record.position for record in reader_of(name, data).records(2)]
        except UserError:
            continue
        assert positions == sorted(set(positions))


@pytest.mark.parametrize("limit", [1, 100, 250])
def test_a_pickles_records_may_be_nested_up_to_the_limit(values, limit):
    record = ["a"]
    for _ in range(limit - 1):
        record = [record]
    assert values("a.pkl", pickle.dumps([record]), max_nesting=limit) == [record]
    with pytest.raises(UserError, match="max_nesting"):
        values("a.pkl", pickle.dumps([record, [record]]), max_nesting=limit)


def test_a_lone_surrogate_spoils_only_its_item(values):
    first, spoilt, last = values("a.pkl", pickle.dumps([{"text": "é"}, {"text": "\ud83d"}, {"text": "c"}]))
    assert (first, spoilt.reason, last) == ({"text": "é"}, "lone surrogate", {"text": "c"})
