import numpy as np
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from lightning_llm.modeling.speech.listener import timed_words
from lightning_llm.modeling.speech.whisper import warp


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (7, 40), (9, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_warping_enters_each_row_where_transformers_does(shape, seed):
    costs = np.random.default_rng(seed).normal(size=shape)
    rows, columns = _dynamic_time_warping(costs)
    assert warp(costs).tolist() == [columns[rows == row][0] for row in range(shape[0])]


def test_words_are_timed_by_their_tokens_even_where_those_are_parts_of_characters():
    content = " hé, 你好。 x".encode()
    words = timed_words(lambda ids: bytes(ids).decode(errors="replace"), list(content), [(n, n + 1) for n in range(17)])
    assert words == [(1, 5, " hé,"), (6, 9, " 你"), (9, 15, "好。"), (16, 17, " x")]
