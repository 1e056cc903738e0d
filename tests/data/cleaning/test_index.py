import tracemalloc

import numpy as np
import pytest

from lightning_llm.data.cleaning import index
from lightning_llm.data.cleaning.entries import reference
from lightning_llm.data.cleaning.index import Index, pairs_of


def entries(count, size, keys):
    rng = np.random.default_rng(0)
    own = (rng.integers(0, keys, rng.integers(size), np.uint64) for _ in range(count))
    return [pairs_of(each, reference(ordinal) + np.arange(len(each))) for ordinal, each in enumerate(own)]


@pytest.mark.parametrize("block", [3, 1000])
def test_it_finds_what_a_dict_finds_also_when_it_is_asked_about_an_earlier_moment(tmp_path, monkeypatch, block):
    monkeypatch.setattr(index, "_BLOCK", block)
    given, wanted = entries(60, 12, 400), np.arange(410, dtype=np.uint64)
    for count in [*range(1, 61, 2), 60, 7, 33]:
        known = {}
        for key, value in np.concatenate(given[:count]).tolist():
            known.setdefault(key, value)
        with Index(tmp_path, "test", count, (), given.__getitem__) as found:
            assert found.find(wanted).tolist() == [known.get(key, -1) for key in range(410)]
    assert len(list(tmp_path.glob("*.run"))) < 15


def test_the_runs_of_another_branch_are_passed_over(tmp_path):
    first, second = entries(12, 9, 10**9), entries(12, 20, 10**9)
    Index(tmp_path, "test", 12, (), first.__getitem__).close()
    own = first[:5] + second[5:]
    wanted = np.unique(np.concatenate(first + second)["key"])
    known = dict(np.concatenate(own[::-1]).tolist())
    with Index(tmp_path, "test", 12, [(5, "other")], own.__getitem__) as found:
        assert found.find(wanted).tolist() == [known.get(key, -1) for key in wanted.tolist()]


def test_memory_does_not_grow_with_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_BLOCK", 10_000)
    monkeypatch.setattr(index, "_SORTED_IN_MEMORY", 20_000)
    given, peaks = entries(128, 20_000, 2**63), []
    for count in (16, 128):
        tracemalloc.start()
        with Index(tmp_path, "test", count, (), given.__getitem__) as found:
            assert (found.find(np.sort(given[0]["key"])) >= 0).all()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0] < sum(each.nbytes for each in given) / 4
