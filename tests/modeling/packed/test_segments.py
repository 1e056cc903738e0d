import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.errors import UserError
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.segments import pack_padded, padded_batches


def as_lists(packed):
    return [part[0].tolist() for part in packed[:3]] + [packed[3]]


def test_padding_goes_from_either_side():
    ids = torch.tensor([[5, 6, 7, 0], [0, 0, 0, 0], [0, 0, 8, 9]])
    assert as_lists(pack_padded(ids, ids != 0)) == [[5, 6, 7, 8, 9], [0, 1, 2, 0, 1], [5, 6, 7, 8, 9], [3, 2]]


def test_rows_that_are_already_packed_keep_their_sequences():
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    positions = torch.tensor([[0, 1, 0, 0], [4, 5, 0, 1]])
    assert as_lists(pack_padded(ids, None, -ids, positions))[1:] == [
        [0, 1, 0, 0, 4, 5, 0, 1],
        [-1, -2, -3, -4, -5, -6, -7, -8],
        [2, 1, 1, 2, 2],
    ]


def test_one_row_of_positions_serves_the_whole_batch():
    assert pack_padded(torch.ones(2, 3), position_ids=torch.tensor([[0, 1, 0]]))[3] == [2, 1, 2, 1]


def test_a_batch_of_padding_becomes_a_filler():
    assert as_lists(pack_padded(torch.ones(2, 3), torch.zeros(2, 3))) == [[0, 0], [0, 1], [-100, -100], [2]]


def test_a_wrong_shape_is_refused_by_name():
    with pytest.raises(UserError, match=r"labels has shape \[2, 2\]"):
        pack_padded(torch.ones(2, 3), labels=torch.ones(2, 2))
    with pytest.raises(UserError, match="rows, tokens"):
        pack_padded(torch.ones(3))


def test_a_padded_batch_has_the_loss_that_transformers_gives_it(tiny):
    model = tiny("gpt2")
    ids = torch.randint(3, 96, (3, 10))
    mask = (torch.arange(10) < torch.tensor([[10], [4], [7]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    found = CausalLM(model).loss(pack_padded(ids, mask, labels, None))
    torch.testing.assert_close(found.total / found.targets, model(ids, attention_mask=mask, labels=labels).loss)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=30))
def test_the_fallback_takes_each_token_once_with_little_padding(lengths):
    batches = list(padded_batches(lengths))
    assert sorted(torch.cat([index[real] for index, real in batches]).tolist()) == list(range(sum(lengths)))
    assert sum(index.numel() for index, _ in batches) <= 1.25 * sum(lengths)
