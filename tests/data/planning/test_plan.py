"""Promises 1 and 2 on the planner."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm.data.hashing import permutation
from lightning_llm.data.planning.best_fit import WholeDocuments, best_fit
from lightning_llm.data.planning.packing import WholeRecords
from lightning_llm.data.planning.plan import plan_window, slots_of_rank
from lightning_llm.errors import UserError

lengths = st.lists(st.integers(1, 70), min_size=1, max_size=60).map(np.array)
seeds = st.none() | st.integers(0, 2**62)
sizes = st.integers(1, 8) | st.integers(1, 1024)


@st.composite
def blocks(draw, overlapping=False):
    max_length = draw(st.integers(2, 40))
    stride = draw(st.integers(1, max_length)) if overlapping else None
    return WholeDocuments(max_length, draw(st.integers(max_length, 200)), stride, draw(st.booleans()))


packers = blocks() | st.integers(70, 300).map(WholeRecords)


def plan_of(lengths, packer, batches_per_step, seed):
    return plan_window(packer.pack(lengths, lengths - 1, seed), batches_per_step, seed)


def as_trained(plan, world_size):
    """For each step, the real micro-batches by slot, put together from what each rank takes."""
    shares = [slots_of_rank(plan.batches.shape[1], rank, world_size) for rank in range(world_size)]
    assert len({len(share) for share in shares}) == 1, "ranks must run equal numbers of micro-batches"
    slots = [slot for share in shares for slot in share]
    assert len(set(slots)) == len(slots)
    return [{s: plan.units(step, s) for s in slots if not plan.is_filler(step, s)} for step in range(len(plan))]


def tokens_of(unit):
    return [(span.record, index) for span in unit for index in range(span.start, span.stop)]


def all_units(plan):
    return [unit for step in as_trained(plan, 1) for batch in step.values() for unit in batch]


@settings(max_examples=150)
@given(lengths, packers, sizes, sizes, seeds)
def test_every_token_is_trained_once_on_any_number_of_ranks(lengths, packer, batches_per_step, world_size, seed):
    steps = as_trained(plan_of(lengths, packer, batches_per_step, seed), world_size)
    batches = [[token for unit in batch for token in tokens_of(unit)] for step in steps for batch in step.values()]
    expected = [(record, index) for record, length in enumerate(lengths) for index in range(length)]
    assert sorted(token for batch in batches for token in batch) == expected
    assert all(0 < len(batch) <= packer.batch_tokens for batch in batches)
    assert all(steps), "no step consists of fillers"


@settings(max_examples=100)
@given(lengths, packers, sizes, sizes, seeds)
def test_the_steps_do_not_depend_on_the_world_size(lengths, packer, batches_per_step, world_size, seed):
    alone = as_trained(plan_of(lengths, packer, batches_per_step, seed), 1)
    assert as_trained(plan_of(lengths.copy(), packer, batches_per_step, seed), world_size) == alone


@given(lengths, blocks() | blocks(overlapping=True), st.integers(1, 9), seeds)
def test_the_plan_knows_each_steps_targets(lengths, packer, batches_per_step, seed):
    plan = plan_of(lengths, packer, batches_per_step, seed)
    for step, batches in enumerate(as_trained(plan, 1)):
        units = [unit for batch in batches.values() for unit in batch]
        sequences = sum(map(len, units)) if packer.isolate_documents else len(units)
        assert plan.targets[step].sum() == sum(len(tokens_of(unit)) for unit in units) - sequences


@given(lengths, packers, sizes, seeds)
def test_fillers_come_only_when_nothing_is_left_to_split(lengths, packer, batches_per_step, seed):
    steps = as_trained(plan_of(lengths, packer, batches_per_step, seed), 1)
    if any(len(step) < batches_per_step for step in steps):
        assert all(len(step) == batches_per_step for step in steps[:-1])
        assert all(len(batch) == 1 for batch in steps[-1].values())


@given(lengths, packers, st.integers(1, 9))
def test_without_a_seed_tokens_come_in_file_order(lengths, packer, batches_per_step):
    tokens = [
        token for unit in all_units(plan_of(lengths, packer, batches_per_step, None)) for token in tokens_of(unit)
    ]
    assert tokens == sorted(tokens)


@given(lengths, blocks() | blocks(overlapping=True), seeds)
def test_only_a_document_that_is_too_long_is_cut_into_pieces_a_stride_apart(lengths, packer, seed):
    expected = []
    for record, length in enumerate(lengths):
        start = 0
        while start + packer.max_length < length:
            expected.append((record, start, start + packer.max_length))
            start += packer.stride or packer.max_length
        expected.append((record, start, length))
    units = all_units(plan_of(lengths, packer, 2, seed))
    assert sorted(span for unit in units for span in unit) == expected
    assert all(len(tokens_of(unit)) <= packer.max_length for unit in units)


@given(lengths, st.integers(70, 150))
def test_best_fit_fills_bins_as_the_textbooks_loop_does(sizes, capacity):
    used = []
    for size in sorted(sizes, reverse=True):
        if fitting := [each for each in used if each + size <= capacity]:
            used[used.index(max(fitting))] += size
        else:
            used.append(size)
    assert sorted(np.bincount(best_fit(sizes, capacity), sizes)) == sorted(used)


@given(lengths, st.integers(70, 300), seeds)
def test_whole_records_are_never_cut(lengths, budget, seed):
    spans = [span for unit in all_units(plan_of(lengths, WholeRecords(budget), 3, seed)) for span in unit]
    assert sorted(spans) == [(record, 0, length) for record, length in enumerate(lengths)]


def test_three_records_keep_1024_ranks_in_step():
    plan = plan_of(np.array([5, 9, 2]), WholeRecords(64), 1024, 0)
    assert len(plan) == 1
    assert [plan.is_filler(0, slot) for slot in range(1024)] == [False] * 3 + [True] * 1021
    assert plan.units(0, 1000) == [[(2, 0, 2)]]


def test_only_the_last_step_is_small():
    plan = plan_of(np.full(9 * 8, 10), WholeRecords(80), 8, None)
    assert plan.tokens.tolist() == [[80] * 8, [10] * 8]


@given(lengths, packers, st.integers(1, 9), seeds)
def test_a_window_that_is_not_the_last_passes_on_at_most_a_step_and_loses_nothing(lengths, packer, count, seed):
    plan = plan_window(packer.pack(lengths, lengths - 1, seed), count, seed, is_last=False)
    passed_on = [token for unit in plan.left_over for token in tokens_of(plan.layout.spans(unit))]
    trained = [token for unit in all_units(plan) for token in tokens_of(unit)]
    assert sorted(trained + passed_on) == [(record, i) for record, length in enumerate(lengths) for i in range(length)]
    assert len(passed_on) <= count * packer.batch_tokens
    assert plan.tokens.all()


def test_a_shuffle_is_even_and_is_the_same_everywhere():
    firsts = Counter(tuple(permutation(3, seed).tolist()) for seed in range(6000))
    assert len(firsts) == 6
    assert all(900 < count < 1100 for count in firsts.values())
    # Stored cursors count on this order.
    assert permutation(8, 0, "records").tolist() == [6, 3, 5, 2, 7, 0, 1, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((16, 0, None), "batch_tokens is 0"),
        ((0, 16, None), "max_length is 0"),
        ((1, 16, None), "nothing to predict"),
        ((32, 16, None), "too few for one sequence"),
        ((16, 16, 17), "would skip text"),
        ((16, 16, 0), "stride is 0"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_by_name(arguments, message):
    with pytest.raises(UserError, match=message):
        WholeDocuments(*arguments, True)


@pytest.mark.acceptance
@pytest.mark.parametrize("packer", [WholeDocuments(2048, 8192, None, True), WholeRecords(8192)])
def test_five_million_records_are_all_planned(packer):
    lengths = np.random.default_rng(0).integers(1, 1000, 5_000_000)
    plan = plan_of(lengths, packer, 1024, 0)
    assert plan.tokens.sum() == lengths.sum()
    ranges = np.sort(plan.batches.reshape(-1, 2), axis=0)
    assert all(before[1] == after[0] for before, after in pairwise(ranges))
