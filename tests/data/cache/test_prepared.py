import numpy as np
import pytest

from lightning_llm.data.cache.prepared import PreparedShard, ShardBuilder, read_table, write_table
from lightning_llm.data.encoding import Example


def table_of(rows, dtype):
    builder = ShardBuilder()
    for position, row in enumerate(rows):
        builder.keep(Example({"values": np.array(row, dtype)}, len(row), 1), 0, position)
    return builder.table()


def rows_of(table):
    shard = PreparedShard(table, ["a.jsonl"])
    return [shard.columns(row)["values"] for row in range(len(shard))]


@pytest.mark.parametrize("dtype", ["uint8", "uint64", "float16", ">i4", ">f8"])
@pytest.mark.parametrize("rows", [[], [[]], [[3, 0, 200]], [[], [1], [7, 5]]])
def test_numbers_come_back_as_they_were_and_cannot_be_written_to(tmp_path, rows, dtype):
    write_table(tmp_path / "shard", table := table_of(rows, dtype))
    for stored, expected in ((table, rows), (read_table(tmp_path / "shard"), rows), (table.slice(1), rows[1:])):
        found = rows_of(stored)
        assert [row.tolist() for row in found] == expected
        assert not any(row.flags.writeable for row in found)


def test_booleans_are_refused_rather_than_read_as_bits():
    with pytest.raises(TypeError, match="bool"):
        table_of([[True] * 100], bool)
