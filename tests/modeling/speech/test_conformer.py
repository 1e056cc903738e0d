import numpy as np
import pytest
import torch

from lightning_llm.audio.transcripts import frames_for_ctc
from lightning_llm.errors import UserError
from lightning_llm.modeling.speech.conformer import Conformer, ConformerConfig
from tests.audio.clips import TINY


def conformer(subsampling):
    torch.manual_seed(0)
    return Conformer(ConformerConfig(**TINY | {"num_layers": 2}, subsampling=subsampling, dropout=0), 80)


@pytest.mark.parametrize("subsampling", [1, 2, 4, 8])
@pytest.mark.parametrize("training", [True, False])
def test_a_clips_output_depends_on_neither_its_padding_nor_its_neighbours(subsampling, training):
    model = conformer(subsampling).train(training)
    lengths = torch.tensor([41, 1, 18, 23, 32])
    mel = torch.randn(5, 50, 80)
    for row, length in zip(mel, lengths, strict=True):
        row[length:] = torch.nan
    together, outputs = model(mel, lengths)
    for row, length in enumerate(lengths):
        alone, _ = model(mel[row : row + 1, :length], length[None])
        assert alone.shape[1] == outputs[row]
        torch.testing.assert_close(together[row, : outputs[row]], alone[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("subsampling", [1, 2, 4, 8])
def test_the_data_asks_for_exactly_the_frames_that_give_ctc_enough_outputs(subsampling):
    fewest = frames_for_ctc(np.array(list(b"three")), subsampling)
    _, outputs = conformer(subsampling)(torch.zeros(2, fewest, 80), torch.tensor([fewest, fewest - 1]))
    assert outputs.tolist() == [6, 5]


def test_attention_tells_near_frames_from_far_ones():
    model = Conformer(ConformerConfig(**TINY, subsampling=1, dropout=0), 80)
    mel = torch.zeros(2, 100, 80)
    mel[0, 40], mel[1, 70] = 5, 5
    hidden, _ = model(mel, torch.tensor([100, 100]))
    # Frame 10 is out of reach of the convolutions, so without positions both clips would give it the same output.
    assert (hidden[0, 10] - hidden[1, 10]).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layer": 2}, "Did you mean num_layers"),
        ({"hidden_size": 100}, "multiple of twice num_heads"),
        ({"kernel_size": 32}, "must be odd"),
        ({"subsampling": 3}, "1, 2, 4 or 8"),
        ({"num_layers": "two"}, "whole number"),
    ],
)
def test_a_wrong_shape_is_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        ConformerConfig.of(settings)
