import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.modeling.speech.ctc import best_paths, ctc_loss, error_counts


def test_the_loss_is_that_of_all_the_paths_that_spell_the_labels():
    logits = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(0))
    chances = logits[0].softmax(dim=-1)
    total = sum(
        math.prod(chances[at, label] for at, label in enumerate(path))
        for path in itertools.product(range(3), repeat=4)
        if [label for label, _ in itertools.groupby(path) if label != 2] == [0, 0]
    )
    losses, _ = ctc_loss(logits, torch.tensor([4]), torch.tensor([[0, 0, 0]]), torch.tensor([2]))
    assert losses.item() == pytest.approx(-math.log(total), rel=1e-5)


def test_exactly_the_clips_of_infinite_loss_are_set_aside_with_no_gradient():
    logits = torch.randn(4, 3, 3, requires_grad=True)
    arguments = torch.tensor([[0, 1, 0], [0, 0, 1], [1, 1, 1], [1, 0, 0]]), torch.tensor([3, 3, 3, 2])
    label_lengths = torch.tensor([3, 3, 2, 2])
    plain = torch.nn.functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *arguments, label_lengths, 2, "none")
    losses, fits = ctc_loss(logits, arguments[1], arguments[0], label_lengths)
    losses.sum().backward()
    assert fits.tolist() == plain.isfinite().tolist() == [True, False, True, True]
    torch.testing.assert_close(losses, plain.nan_to_num(posinf=0))
    assert logits.grad.isfinite().all()
    assert not logits.grad[1].any()


def test_decoding_merges_repeats_drops_blanks_and_ignores_padding():
    logits = torch.eye(3)[torch.tensor([[0, 0, 2, 0, 1, 1], [2, 1, 2, 0, 0, 0]])]
    assert best_paths(logits, torch.tensor([6, 3])) == [[0, 0, 1], [1]]


@given(st.text("abc", max_size=12), st.text("abd", max_size=12))
def test_edit_distance_is_torchaudios(said, heard):
    from torchaudio import functional

    assert error_counts([said], [heard])["character_errors"] == functional.edit_distance(said, heard)
    assert error_counts([" ".join(said)], [" ".join(heard)])["word_errors"] == functional.edit_distance(said, heard)


def test_errors_are_counted_by_word_and_by_character():
    counts = error_counts(["the cat sat", "go"], ["the cut", "go on"])
    assert counts == {"word_errors": 3, "words": 4, "character_errors": 8, "characters": 13}
