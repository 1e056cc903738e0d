"""A corpus that is sorted by topic trains, validates and is sampled evenly. All is counted from the batches."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest

from lightning_llm import PackedTextDataset, PretrainDataModule, Source
from tests.harness.remote import disk_use
from tests.harness.tiny import sequences_of

TOPICS, WINDOWS = "abcdefghij", 20
SIZES = {"max_length": 64, "batch_tokens": 512}


def sorted_texts(count):
    """A text's first letter is its topic."""
    rng = random.Random(0)
    return [f"{TOPICS[n * len(TOPICS) // count]}{n} {rng.randbytes(rng.randint(2, 25)).hex()}" for n in range(count)]


TEXTS = sorted_texts(12_000)


def write(folder, files, suffix=".jsonl"):
    """Gives the window of which they make twenty."""
    folder.mkdir(exist_ok=True)
    for number, texts in enumerate(np.array_split(TEXTS, files)):
        content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        (folder / f"{number:02}{suffix}").write_bytes(gzip.compress(content, mtime=0) if "gz" in suffix else content)
    return disk_use(folder) // WINDOWS + 1


def texts_of(batches):
    return [bytes(ids[:-1]).decode() for batch in batches for ids in sequences_of(batch)]


def distance_from_even(texts):
    """The total variation."""
    counts = Counter(text[0] for text in texts)
    return sum(abs(counts[topic] / len(texts) - 1 / len(TOPICS)) for topic in TOPICS) / 2


@pytest.fixture(scope="module", params=[(1, ".jsonl", 0.15), (40, ".jsonl.gz", 0.3)], ids=["plain", "gzip"])
def corpus(request, tmp_path_factory):
    """Its folder, the settings to read it with, and the distance from even that each part of an epoch may have."""
    files, suffix, limit = request.param
    folder = tmp_path_factory.mktemp("sorted")
    window_size = write(folder / "in", files, suffix)
    return folder / "in", SIZES | {"window_size": window_size, "cache_dir": folder / "cache"}, limit


@pytest.mark.parametrize("seed", range(2))
def test_every_twentieth_of_an_epoch_has_every_topic_and_only_the_last_step_is_small(corpus, seed):
    folder, settings, limit = corpus
    batches = list(PackedTextDataset(folder, "bytes", seed=seed, batches_per_step=8, **settings))
    trained = texts_of(batches)
    assert sorted(trained) == sorted(TEXTS)
    assert max(map(distance_from_even, np.array_split(trained, 20))) <= limit
    assert min(batch["input_ids"].numel() for batch in batches[:-8]) > 512 - 64


@pytest.mark.parametrize("shuffle", [True, False])
def test_held_out_records_are_of_every_topic_and_never_train(corpus, shuffle):
    folder, settings, _ = corpus
    data = PretrainDataModule(folder, tokenizer="bytes", val_size=200, shuffle=shuffle, **settings)
    held_out = texts_of(data.val_dataloader())
    assert len(held_out) == 200
    assert distance_from_even(held_out) <= 0.15
    assert sorted(held_out + texts_of(data.train_dataloader())) == sorted(TEXTS)


@pytest.mark.parametrize("quota", [200, 2000])
def test_a_quota_is_of_every_topic(corpus, quota):
    folder, settings, _ = corpus
    trained = texts_of(PackedTextDataset(Source(folder, quota=quota), "bytes", **settings))
    assert len(set(trained)) == len(trained) == quota
    assert distance_from_even(trained) <= 0.15


@pytest.mark.parametrize("val_size", [None, 200])
def test_the_first_step_waits_for_one_window_and_each_file_is_fetched_once(server, tmp_path, monkeypatch, val_size):
    monkeypatch.setattr("lightning_llm.data.stream.Background", lambda call: None)
    settings = SIZES | {"tokenizer": "bytes", "window_size": write(tmp_path, 40, ".jsonl.gz"), "val_size": val_size}
    server.publish(tmp_path)
    batches = iter(PretrainDataModule(server.urls(), **settings).train_dataloader())
    first = next(batches)
    assert 0 < sum(len(server.files[name]) for name in server.downloads) <= settings["window_size"]
    assert texts_of([first, *batches]) == texts_of(PretrainDataModule(tmp_path, **settings).train_dataloader())
    assert server.downloads == dict.fromkeys(server.files, 1)
