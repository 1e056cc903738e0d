import itertools
from unittest import mock

import pytest

from lightning_llm.data.formats import ReadOptions, open_reader, stored


@pytest.fixture(scope="session")
def reader_of(tmp_path_factory):
    """Opens bytes as a file of the given name, stored as a download is: under another name."""
    folder, numbers = tmp_path_factory.mktemp("formats"), itertools.count()

    def reader_of(name, data, **options):
        path = folder / str(next(numbers))
        path.write_bytes(data)
        return open_reader(path, name, ReadOptions(**options))

    return reader_of


@pytest.fixture(scope="session")
def values(reader_of):
    return lambda name, data, **options: [record.value for record in reader_of(name, data, **options).records()]


@pytest.fixture(scope="session")
def sharded():
    """The records of all shards, after checking that each shard alone, read in small chunks, gives its part."""

    def plain(records):
        return [(shard, at, value.tolist() if hasattr(value, "tolist") else value) for shard, at, value in records]

    def sharded(reader, count, chunk=stored.CHUNK):
        together = plain(reader.records(count))
        with mock.patch.object(stored, "CHUNK", chunk):
            alone = [plain(reader.records(count, only=shard)) for shard in range(count)]
        assert alone == [[record for record in together if record[0] == shard] for shard in range(count)]
        assert list(itertools.chain(*alone)) == together
        return [record[1:] for record in together]

    return sharded
