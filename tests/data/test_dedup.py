import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.cleaning.ledger import Ledger, LedgerIncomplete, ShardChanged, Visit
from lightning_llm.data.dedup import Hashes

# So few values that hashes often agree in one half and differ in the other.
shard = st.lists(st.tuples(st.sampled_from([0, 1, 2, 2**63, 2**64 - 1]), st.integers(0, 3)), max_size=12)


def visit(number, pairs, digest="a"):
    highs, lows = zip(*pairs, strict=True) if pairs else ((), ())
    return Visit(number, digest, Hashes(np.array(highs, np.uint64), np.array(lows, np.uint32)))


@given(windows=st.lists(st.lists(shard, min_size=1, max_size=3), min_size=1, max_size=4))
def test_the_ledger_keeps_what_a_python_set_keeps_in_every_epoch(tmp_path_factory, windows):
    folder = tmp_path_factory.mktemp("ledger")
    seen, count, history = set(), 0, []
    for window in windows:
        visits = [visit(count + offset, pairs) for offset, pairs in enumerate(window)]
        expected = [[row for row, pair in enumerate(pairs) if not (pair in seen or seen.add(pair))] for pairs in window]
        for _rank in range(2):
            ledger = Ledger(folder, count)
            assert [rows.tolist() for rows in ledger.keep(visits)] == expected
            ledger.save(folder)
        count = ledger.count
        history += zip(visits, expected, strict=True)
    later = Ledger(folder, count)
    assert [rows.tolist() for rows in later.keep([v for v, _ in history[::-1]])] == [rows for _, rows in history[::-1]]
    assert later.count == count
    assert sum(path.stat().st_size for path in folder.glob("*.hashes")) == 12 * len(seen)


def test_missing_entries_and_changed_shards_are_noticed(tmp_path):
    ledger = Ledger(tmp_path, 0)
    ledger.keep([visit(7, [(1, 1)])])
    ledger.save(tmp_path)
    with pytest.raises(ShardChanged):
        Ledger(tmp_path, 1).keep([visit(7, [(2, 2)], digest="b")])
    with pytest.raises(LedgerIncomplete):
        Ledger(tmp_path, 2)


def test_an_entry_that_is_cut_short_is_decided_again_and_loses_no_document(tmp_path):
    visits = [visit(0, [(1, 1), (2, 2), (1, 1), (3, 3)])]
    ledger = Ledger(tmp_path, 0)
    ledger.keep(visits)
    ledger.save(tmp_path)
    next(tmp_path.iterdir()).write_bytes(b"")
    with pytest.raises(LedgerIncomplete):
        Ledger(tmp_path, 1)
    assert Ledger(tmp_path, 0).keep(visits)[0].tolist() == [0, 1, 3]
