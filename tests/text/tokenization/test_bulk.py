import functools
import inspect
import json
import pickle
import subprocess
import sys
import textwrap
import tracemalloc
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch.utils.data import DataLoader
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from lightning_llm.text.tokenization import bulk, pieces
from lightning_llm.text.tokenization.bulk import BulkTokenizer
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

PROSE = inspect.getsource(textwrap)
HUB = [
    "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilgpt2",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
]
ATOMS = [
    *" \n\t\r\v\f\0\x04\x7f\x85\xa0\u3000\u2028\u0301\u200d.,'’-#1²٣ⅣⒶaBéİ中。あ한😀\u061d\u0897",
    *["  ", "\n\n", "the", "'s", "'ll", "23", "</s>", "<unk>", "<|endoftext|>", "[UNK]", "<tag>"],
]
awkward_texts = st.lists(st.lists(st.sampled_from(ATOMS), max_size=12).map("".join) | st.text(), max_size=8)


def trained(kind):
    """A small tokenizer of a common type, with a special token and an ordinary added one."""
    backend = Tokenizer(models.BPE())
    options = {"vocab_size": 900, "special_tokens": ["</s>", "[UNK]"], "show_progress": False}
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    if kind == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(PROSE.splitlines(), trainer)
    backend.add_tokens(["<tag>"])
    backend.enable_truncation(5)
    backend.enable_padding(length=9)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(
    scope="module", params=["bytes", "gpt2", "llama", *(pytest.param(name, marks=pytest.mark.slow) for name in HUB)]
)
def tokenizer(request):
    return trained(request.param) if request.param in ("gpt2", "llama") else load_tokenizer(request.param)


@functools.cache
def never_spelling_special_tokens(tokenizer):
    """Unigram finds them among its pieces in spite of `split_special_tokens`, unless their scores forbid it."""
    if not tokenizer.is_fast or not isinstance(tokenizer.backend_tokenizer.model, models.Unigram):
        return tokenizer
    parts, special = json.loads(tokenizer.backend_tokenizer.to_str()), set(tokenizer.all_special_tokens)
    parts["model"]["vocab"] = [(piece, -1e3 if piece in special else score) for piece, score in parts["model"]["vocab"]]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(parts)))


def assert_exact(tokenizer, texts, **options):
    found = BulkTokenizer(tokenizer, **options).encode(texts)
    assert len(found) == len(texts)
    tokenizer = never_spelling_special_tokens(tokenizer)
    for text, ids in zip(texts, found, strict=True):
        expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        assert np.array_equal(ids, expected), repr(text[:200])


@pytest.fixture
def unaudited(monkeypatch):
    """Shows that routing alone keeps the ids exact."""
    monkeypatch.setattr(bulk._Backends, "_audit", lambda *_: None)


@pytest.mark.usefixtures("unaudited")
def test_awkward_text_gets_the_ids_of_transformers(tokenizer, monkeypatch):
    monkeypatch.setattr(bulk, "_TOKIE_PIECE", 3)

    @settings(max_examples=40)
    @given(awkward_texts)
    def check(texts):
        assert_exact(tokenizer, texts)

    check()
    assert_exact(tokenizer, [first + second + "a" for first in ATOMS for second in ATOMS])


@pytest.mark.usefixtures("unaudited")
@pytest.mark.parametrize("use_tokie", [True, False])
def test_long_documents_get_the_ids_of_transformers(tokenizer, use_tokie, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 1000)
    for text in (PROSE, "a  \n  b" * 3000, "=" * 12_000, "x" + " " * 12_000 + "a", "中文。" * 4000):
        assert_exact(tokenizer, [text], use_tokie=use_tokie)


@pytest.mark.slow
@pytest.mark.usefixtures("unaudited")
@pytest.mark.parametrize("name", [*HUB[:3], "google-bert/bert-base-uncased"])
def test_every_character_that_tokie_is_given_gets_the_ids_of_transformers(name):
    trusted = [each for each in map(chr, range(0x20000)) if bulk._is_agreed(each)]
    assert_exact(load_tokenizer(name), [f"a{each}s {each}'s  {each}.{each}1" for each in trusted])


@pytest.mark.slow
def test_real_text_gets_the_ids_of_transformers(tokenizer, real_data, caplog):
    english = (real_data / "text/en/wikitext2-00.jsonl").read_bytes().splitlines()[:30]
    others = [path.read_text(encoding="utf-8") for path in sorted(real_data.glob("text/*/*.txt"))[::4]]
    assert_exact(tokenizer, [json.loads(line)["text"] for line in english] + others)
    assert not caplog.records


def test_a_wrong_tokie_is_caught_and_dropped_with_one_log_line(monkeypatch, caplog):
    def wrong(texts, add_special_tokens):
        return np.zeros(len(texts), np.uint32), np.ones(len(texts), np.uint64)

    monkeypatch.setattr(bulk._Backends, "_tokie", property(lambda _: types.SimpleNamespace(encode_batch_flat=wrong)))
    tokenizer = trained("gpt2")
    encoder = BulkTokenizer(tokenizer)
    for text in ("the first call", "the second call"):
        assert encoder.encode([text])[0].tolist() == tokenizer.encode(text)
    assert [record.name for record in caplog.records] == [bulk.__name__]


def test_a_pure_python_tokenizer_works():
    assert_exact(ByT5Tokenizer(), ["", "é</s> a"])


def test_a_copy_works_without_torch_or_transformers():
    tokenizer = trained("gpt2")
    encoder = BulkTokenizer(tokenizer)
    encoder.encode(["used before"])
    code = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).encode(['the text'])[0].tolist(),"
        "{'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(encoder))
    assert output.decode().strip() == f"{tokenizer.encode('the text')} set()"


@pytest.mark.parametrize("use_tokie", [True, False])
def test_a_forked_worker_does_not_hang_after_the_parent_has_tokenised(use_tokie, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    encoder, texts = BulkTokenizer(trained("gpt2"), use_tokie), [PROSE] * 20
    expected = encoder.encode(texts)
    loader = DataLoader(texts, 20, collate_fn=encoder.encode, num_workers=1, timeout=30, multiprocessing_context="fork")
    assert np.array_equal(next(iter(loader)), expected)


@pytest.mark.acceptance
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("use_tokie", [True, False])
def test_a_document_of_fifty_megabytes_needs_under_a_gigabyte(use_tokie):
    tokenizer, sentence = load_tokenizer(HUB[0]), " It was the best of times, it was the worst, 1859."
    code = (
        f"import pickle, re, sys; ids, = pickle.load(sys.stdin.buffer).encode([{sentence!r} * 1_000_000]);"
        r"print(len(ids), re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    copy = pickle.dumps(BulkTokenizer(tokenizer, use_tokie))
    ids, peak_kb = map(int, subprocess.check_output([sys.executable, "-c", code], input=copy).split())
    print(f"peak {peak_kb / 1e3:.0f} MB")
    assert ids == 1_000_000 * len(tokenizer.encode(sentence))
    assert peak_kb < 1_000_000


def test_a_vocabulary_that_tokie_cannot_take_is_not_held_as_python_objects():
    spec = Tokenizer(models.WordLevel({f"word{n}": n for n in range(20_000)}, "word0")).to_str()
    tracemalloc.start()
    try:
        backends = bulk._Backends(spec)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert not backends.suits_tokie
    assert held < peak / 10


@settings(max_examples=60)
@given(awkward_texts)
def test_the_search_for_odd_pieces_finds_what_a_plain_loop_finds(texts):
    def oddness(text):
        is_trusted = all(" " <= each <= "~" or each in "\t\r\n" or bulk._is_agreed(each) for each in text)
        return 1 - len(text) / len(text.encode()) if is_trusted and "\t'" not in text else np.nan

    texts = [f"{text}." for text in texts]
    np.testing.assert_allclose(bulk._oddness(texts), list(map(oddness, texts)))
