from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.planning.bucketing import Buckets


def batches_of(packer, lengths, targets, seed):
    layout = packer.pack(np.array(lengths), np.array(targets), seed)
    return [[layout.spans(unit)[0].record for unit in range(*edges)] for edges in pairwise(layout.edges)]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 20)), min_size=1), st.none() | st.integers(0, 9))
def test_each_record_is_in_one_batch_and_each_batch_is_as_full_as_the_budget_allows(records, seed):
    def cost(batch):
        return (max(records[n][0] for n in batch) + max(records[n][1] for n in batch)) * len(batch)

    batches = batches_of(Buckets(200), *zip(*records, strict=True), seed)
    assert sorted(sum(batches, [])) == list(range(len(records)))  # noqa: RUF017
    assert all(cost(batch) <= 200 for batch in batches)
    assert all(cost([*batch, following[0]]) > 200 for batch, following in pairwise(batches))


def test_without_a_seed_training_keeps_file_order_and_evaluation_sorts():
    lengths, targets = [10, 90, 20, 80], [1, 1, 1, 1]
    assert batches_of(Buckets(200), lengths, targets, None) == [[0, 1], [2, 3]]
    assert batches_of(Buckets(200, stretch=2).for_evaluation(), lengths, targets, None) == [[1, 3], [2, 0]]


def test_each_seed_puts_other_records_together():
    lengths = np.random.default_rng(0).integers(200, 1500, 5000)
    first, second = ({frozenset(b) for b in batches_of(Buckets(16_000), lengths, lengths // 7, s)} for s in (0, 1))
    assert len(first & second) < len(first) / 20
