import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm.errors import UserError

ROWS = [{"Text": f"row {number}", "messages": [{"role": "user"}], "id": number} for number in range(600)]


def parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, file, **options)
    return file.getvalue()


@settings(max_examples=25)
@given(rows=st.integers(0, 600), group=st.integers(30, 700), count=st.integers(1, 7))
def test_shards_hold_each_row_once(reader_of, sharded, rows, group, count):
    reader = reader_of("a.parquet", parquet(ROWS[:rows], row_group_size=group))
    assert sharded(reader, count) == list(enumerate(ROWS[:rows], 1))


def test_only_wanted_columns_are_read_unless_there_are_none(values):
    assert values("a.parquet", parquet(ROWS[:1]), columns=("text", "content")) == [{"Text": "row 0"}]
    assert values("a.parquet", parquet(ROWS[:1]), columns=("content",)) == ROWS[:1]


def test_invalid_text_spoils_only_its_row(values):
    first, damaged = values("a.parquet", parquet(pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())})))
    assert (first, damaged.reason) == ({"text": "a"}, "invalid UTF-8")


def test_a_cut_file_is_refused(values):
    with pytest.raises(UserError, match=r"a\.parquet is a cut or corrupt Parquet"):
        values("a.parquet", parquet(ROWS)[:-100])


@pytest.mark.parametrize("option", ["max_record_size", "max_compression_ratio"])
def test_limits_hold_for_rows(values, option):
    with pytest.raises(UserError, match=option):
        values("a.parquet", parquet([{"text": "a" * 10_000}] * 500, compression="zstd"), **{option: 100})


@given(index=st.integers(0, 10_000), byte=st.integers(0, 255))
def test_a_mutated_file_gives_rows_or_our_own_error(reader_of, index, byte):
    data = bytearray(parquet(ROWS[:3], store_schema=False))
    data[index % len(data)] = byte
    try:
        positions = [record.position for record in reader_of("a.parquet", data).records(2)]
    except UserError:
        return
    assert positions == [1, 2, 3]
