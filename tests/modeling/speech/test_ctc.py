import itertools
import math
from collections import Counter

import pytest
import torch

from lightning_llm.modeling.speech.ctc import CTCListener, beam_search, best_paths, ctc_loss
from lightning_llm.modeling.speech.listener import Decoding


def test_the_loss_is_that_of_all_the_paths_that_spell_the_labels():
    logits = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(0))
    chances = logits[0].softmax(dim=-1)
    total = sum(
        math.prod(chances[at, label] for at, label in enumerate(path))
        for path in itertools.product(range(3), repeat=4)
        if [label for label, _ in itertools.groupby(path) if label != 2] == [0, 0]
    )
    losses, _ = ctc_loss(logits, torch.tensor([4]), torch.tensor([[0, 0, 0]]), torch.tensor([2]), 2)
    assert losses.item() == pytest.approx(-math.log(total), rel=1e-5)


def test_exactly_the_clips_of_infinite_loss_are_set_aside_with_no_gradient():
    logits = torch.randn(4, 3, 3, requires_grad=True)
    arguments = torch.tensor([[0, 1, 0], [0, 0, 1], [1, 1, 1], [1, 0, 0]]), torch.tensor([3, 3, 3, 2])
    label_lengths = torch.tensor([3, 3, 2, 2])
    plain = torch.nn.functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *arguments, label_lengths, 2, "none")
    losses, fits = ctc_loss(logits, arguments[1], arguments[0], label_lengths, 2)
    losses.sum().backward()
    assert fits.tolist() == plain.isfinite().tolist() == [True, False, True, True]
    torch.testing.assert_close(losses, plain.nan_to_num(posinf=0))
    assert logits.grad.isfinite().all()
    assert not logits.grad[1].any()


def test_decoding_merges_repeats_drops_blanks_and_ignores_padding():
    logits = torch.eye(3)[torch.tensor([[0, 0, 2, 0, 1, 1], [2, 1, 2, 0, 0, 0]])]
    assert best_paths(logits, torch.tensor([6, 3]), 2) == [[0, 0, 1], [1]]


@pytest.mark.parametrize("seed", range(8))
def test_a_wide_beam_finds_the_labels_whose_paths_are_likeliest_together(seed):
    scores = torch.randn(6, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(dim=-1)
    totals = Counter()
    for path in itertools.product(range(3), repeat=6):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != seed % 3)
        totals[labels] += scores[range(6), path].sum().exp().item()
    assert tuple(beam_search(scores, seed % 3, 200)) == totals.most_common(1)[0][0]


def test_a_beam_hears_what_no_single_path_does_and_survives_a_long_clip():
    scores = torch.tensor([[0.4, 0.6], [0.4, 0.6]]).log()
    assert (best_paths(scores[None], torch.tensor([2]), 1), beam_search(scores, 1, 2)) == ([[]], [0])
    unsure = torch.tensor([[0.5, 0.2, 0.2, 0.1], [0.2, 0.5, 0.2, 0.1]]).log().repeat(800, 1)
    assert len(beam_search(unsure, 3, 3)) > 800


class Scripted(CTCListener):
    """Hears one of its symbols at each output of 0.1 s."""

    SYMBOLS, blank, seconds_an_output = " ab_", 3, 0.1

    def logits(self, batch):
        return 9 * torch.eye(4)[[self.SYMBOLS.index(symbol) for symbol in batch]][None], torch.tensor([len(batch)])

    def spell(self, ids):
        return "".join(self.SYMBOLS[number] for number in ids)


@pytest.mark.parametrize("beam_size", [1, 4])
def test_a_word_lasts_from_its_first_output_to_its_last(beam_size):
    (heard,) = Scripted().hear("_ _aab_b__ __a_ ", Decoding(beam_size, times_words=True))
    assert heard.text == "abb a"
    assert [(round(start, 3), round(end, 3), text) for start, end, text in heard.words] == [
        (0.3, 0.8, " abb"),
        (1.3, 1.4, " a"),
    ]
    assert Scripted().hear("__ _", Decoding(beam_size, times_words=True)) == [("", ())]
