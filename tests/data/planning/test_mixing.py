"""Weights and quotas, counted from the windows themselves."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm import PretrainDataModule, Source, UserError
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.cursor import Cursor, WindowStart
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import documents, write_jsonl

ENCODER = DocumentEncoder(load_tokenizer("bytes"), True)
TEXTS = [documents(count, seed) for seed, count in enumerate([120, 30, 7])]
LONGEST = max(len(text.encode()) + 1 for texts in TEXTS for text in texts)
window_sizes = st.sampled_from([2000, 4000, 10**6])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three sources of falling size. Each holds some of its documents twice."""
    folder = tmp_path_factory.mktemp("mix")
    for number, texts in enumerate(TEXTS):
        write_jsonl(folder / f"{number}.jsonl", texts + texts[::5])
    return folder


@pytest.fixture(scope="module")
def corpus_of(folder, tmp_path_factory):
    def make(options, window_size, seed=0, shuffle=True, val_size=None):
        sources = [Source(folder / f"{number}.jsonl", **each) for number, each in enumerate(options)]
        shared = CorpusOptions(seed, shuffle, True, window_size, folder / "cache", 0, val_size)
        return Corpus.of(sources, ENCODER, shared, tmp_path_factory.mktemp("state"))

    return make


def text_of(columns):
    return bytes(columns["input_ids"][:-1].tolist()).decode()


def texts_in(window):
    return [text_of(window.columns(record)) for record in range(len(window))]


def by_source(texts):
    return [[text for text in texts if text.startswith(f"{number}.")] for number in range(3)]


def size(texts):
    return sum(len(text.encode()) + 1 for text in texts)


def check_even_repeats(taken, available):
    counts = Counter(taken)
    assert counts.keys() <= set(available)
    assert max(counts[text] for text in available) - min(counts[text] for text in available) <= 1


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), min_size=3, max_size=3), window_sizes, st.integers(0, 3), st.booleans())
def test_weights_hold_in_each_window_and_the_longest_source_comes_once(corpus_of, weights, window_size, seed, shuffle):
    windows = [
        texts_in(o.window) for o in corpus_of([{"weight": w} for w in weights], window_size, seed, shuffle).epoch()
    ]
    for texts in windows:
        for weight, taken in zip(weights, by_source(texts), strict=True):
            assert size(taken) == pytest.approx(size(texts) * weight / sum(weights), abs=2 * LONGEST)
    epoch = by_source([text for texts in windows for text in texts])
    for taken, texts in zip(epoch, TEXTS, strict=True):
        assert set(taken) == set(texts)
        check_even_repeats(taken, texts)
    longest = max(range(3), key=lambda number: size(TEXTS[number]) / weights[number])
    assert sorted(epoch[longest]) == sorted(TEXTS[longest])


@settings(max_examples=15)
@given(st.lists(st.none() | st.integers(1, 200), min_size=3, max_size=3).filter(any), window_sizes, st.integers(0, 3))
def test_a_quota_is_met_exactly_and_a_source_without_one_comes_once(corpus_of, quotas, window_size, seed):
    windows = list(corpus_of([{"quota": quota} for quota in quotas], window_size, seed).epoch())
    epoch = by_source([text for opened in windows for text in texts_in(opened.window)])
    for quota, taken, texts in zip(quotas, epoch, TEXTS, strict=True):
        assert len(taken) == (quota or len(texts))
        check_even_repeats(taken, texts)
    shares = [opened.share[1] for opened in windows]
    assert shares == sorted(shares)
    assert max(size(texts_in(opened.window)) for opened in windows) < 2 * window_size


def test_a_quota_is_spread_over_an_epoch_that_weights_make(corpus_of):
    windows = [
        by_source(texts_in(o.window)) for o in corpus_of([{"weight": 3}, {"weight": 1}, {"quota": 70}], 2500).epoch()
    ]
    counts = [len(window[2]) for window in windows]
    assert sum(counts) == 70
    assert len(counts) > 2
    assert max(counts) <= 2 * min(counts)


def test_sources_are_interleaved_also_in_file_order(corpus_of):
    (opened,) = corpus_of([{"quota": 4}, {"quota": 2}], 10**6, shuffle=False).epoch()
    assert [text.split()[0] for text in texts_in(opened.window)] == ["0.0", "1.0", "0.1", "0.2", "1.1", "0.3"]


def test_each_epoch_samples_anew(corpus_of):
    corpus = corpus_of([{"quota": 20}], 10**6)
    first = corpus.open(WindowStart())
    assert set(texts_in(first.window)) != set(texts_in(corpus.open(first.following).window))


def test_a_window_opens_from_its_stored_start_alone(corpus_of):
    options = [{"weight": 1}, {"weight": 2}, {"quota": 30}]
    corpus = corpus_of(options, 2500)
    windows = list(corpus.epoch())
    for before, expected in pairwise(windows):
        again = corpus_of(options, 2500)
        again.state_folder = corpus.state_folder
        start = Cursor.from_plain(Cursor(before.following).to_plain()).start
        assert texts_in(again.open(start).window) == texts_in(expected.window)


def test_a_repeated_source_shares_nothing_with_validation(corpus_of):
    corpus = corpus_of([{"quota": 10}, {"quota": 150}], 2500, val_size=6)
    trained = [text for opened in corpus.epoch() for text in texts_in(opened.window)]
    held_out = {text_of(corpus.held_out.shard.columns(row)) for row in range(6)}
    assert len(trained) == 160
    assert held_out & set(TEXTS[1])
    assert not held_out & set(trained)


def test_the_report_gives_each_sources_share_and_passes(folder):
    sources = [Source(folder / "1.jsonl", name="some", quota=10), Source(folder / "2.jsonl", name="often", quota=21)]
    report = PretrainDataModule(sources, tokenizer="bytes", shuffle=False).report()["sources"]
    assert (report["some"]["passes"], report["often"]["passes"]) == (1, 3)
    assert report["some"]["dropped"] == {"duplicate": 6, "over quota": 20}
    assert report["often"]["share"] == pytest.approx(3 * size(TEXTS[2]) / (3 * size(TEXTS[2]) + size(TEXTS[1][:10])))


def test_a_mix_that_cannot_be_met_is_explained(corpus_of, folder, tmp_path):
    with pytest.raises(UserError, match=r"1\.jsonl has no weight"):
        corpus_of([{"weight": 1}, {}], 700)
    with pytest.raises(UserError, match="both a weight and a quota"):
        Source("a", weight=1, quota=1)
    with pytest.raises(UserError, match="weight is 0"):
        Source("a", weight=0)
    for option in ("weight", "quota"):
        sources = [
            Source(path, **{option: 1}) for path in (folder / "0.jsonl", write_jsonl(tmp_path / "none.jsonl", [""]))
        ]
        with pytest.raises(UserError, match=r"No record of .*none\.jsonl is left"):
            PretrainDataModule(sources, tokenizer="bytes").report()
