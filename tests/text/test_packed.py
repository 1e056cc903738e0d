"""`PackedTextDataset`: from files to batches with no Lightning."""

import gzip
import json
import os
import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard
from torch.utils.data import DataLoader

from lightning_llm import PackedTextDataset, Source, UserError
from tests.harness.tiny import EOS, documents, ids_of, sequences_of, write_jsonl

TEXTS = documents(120)
LINE = [token for text in TEXTS for token in ids_of(text)]


def dataset(files, **settings):
    return PackedTextDataset(files, "bytes", **{"max_length": 32, "batch_tokens": 96, **settings})


def tokens(batches):
    return [token for batch in batches if batch["targets"] for token in batch["input_ids"][0].tolist()]


def whole_documents(batches):
    return sorted(bytes(ids[:-1]).decode() for batch in batches if batch["targets"] for ids in sequences_of(batch))


def jsonl():
    return "".join(json.dumps({"content": text}) + "\n" for text in TEXTS).encode()


WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(jsonl()),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl())),
    "a.jsonl.zst": lambda path: path.write_bytes(zstandard.compress(jsonl())),
    "a.json": lambda path: path.write_text(json.dumps([{" Text ": text} for text in TEXTS], indent=1)),
    "a.txt": lambda path: path.write_text("\n".join(TEXTS), encoding="utf-8"),
    "a.parquet": lambda path: pq.write_table(pa.table({"id": range(120), "text": TEXTS}), path, row_group_size=17),
    "ids.jsonl": lambda path: write_jsonl(path, [{"input_ids": ids_of(text)} for text in TEXTS]),
    "a.npy": lambda path: np.save(path, np.array(LINE, np.uint16)),
    "a.pkl": lambda path: path.write_bytes(pickle.dumps(LINE)),
    "lists.pkl": lambda path: path.write_bytes(pickle.dumps([ids_of(text) for text in TEXTS])),
}


@pytest.mark.parametrize("window_size", ["1MB", 900])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tokens_in_file_order(tmp_path, name, window_size):
    WRITERS[name](tmp_path / name)
    batches = dataset(Source(tmp_path / name, sample_by="line"), shuffle=False, window_size=window_size)
    assert tokens(batches) == LINE


@pytest.mark.parametrize(
    ("isolate", "positions", "labels"),
    [
        (True, [0, 1, 0, 1, 0, 1, 2, 3, 0, 1], [-100, EOS, -100, EOS, -100, 100, 101, 102, -100, EOS]),
        (False, [0, 1, 2, 3, 0, 1, 2, 3, 0, 1], [-100, EOS, 98, EOS, -100, 100, 101, 102, -100, EOS]),
    ],
)
def test_positions_restart_at_blocks_and_at_isolated_documents(tmp_path, isolate, positions, labels):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "b", "cdefg"])
    (batch,) = dataset(path, max_length=4, shuffle=False, isolate_documents=isolate)
    assert batch["input_ids"].tolist() == [[97, EOS, 98, EOS, 99, 100, 101, 102, 103, EOS]]
    assert batch["position_ids"].tolist() == [positions]
    assert batch["labels"].tolist() == [labels]
    assert batch["targets"] == batch["step_targets"] == sum(label != -100 for label in labels)


def test_the_name_of_a_special_token_in_a_document_is_text(tmp_path):
    assert tokens(dataset(write_jsonl(tmp_path / "a.jsonl", ["a</s><unk>"]))) == ids_of("a</s><unk>")


def test_a_tokenizers_own_bos_opens_each_document_and_its_eos_is_not_doubled(tmp_path):
    from tokenizers.processors import TemplateProcessing

    from lightning_llm.text.tokenization.tokenizer import load_tokenizer

    tokenizer = load_tokenizer("bytes")
    frame = TemplateProcessing(single="<system> $A </s>", special_tokens=[("<system>", 259), ("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = frame
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "b"])
    assert tokens(PackedTextDataset(path, tokenizer, shuffle=False)) == [259, 97, EOS, 259, 98, EOS]


@pytest.mark.parametrize("window_size", ["1MB", 700])
@pytest.mark.parametrize("world_size", [1, 3, 40])
def test_ranks_get_each_distinct_document_once_in_equal_numbers_of_batches(tmp_path, world_size, window_size):
    for number in range(4):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", TEXTS[number * 10 : number * 10 + 25])
    settings = {"max_length": 4096, "batch_tokens": 4096, "world_size": world_size, "window_size": window_size}
    shares = [list(dataset(tmp_path / "in", rank=rank, **settings)) for rank in range(world_size)]
    assert len({len(share) for share in shares}) == 1
    assert whole_documents(batch for share in shares for batch in share) == sorted(TEXTS[:55])
    assert all((batch["labels"] != -100).sum() == batch["targets"] for share in shares for batch in share)


def test_without_dedup_copies_stay(tmp_path):
    assert whole_documents(dataset(write_jsonl(tmp_path / "a.jsonl", ["x", "y", "x"]), dedup=False)) == ["x", "x", "y"]


def test_windows_of_nothing_but_duplicates_are_passed_over(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["first"] * 100 + ["last"] * 100)
    assert tokens(dataset(path, window_size=300, shuffle=False)) == ids_of("first") + ids_of("last")


def test_the_order_follows_seed_and_epoch_and_not_the_workers(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS + TEXTS[:30])
    data = dataset(path, window_size=2000)
    loader = DataLoader(data, batch_size=None, num_workers=2, persistent_workers=True, timeout=60)
    first = tokens(loader)
    assert first == tokens(data) == tokens(dataset(path, window_size=2000))
    data.set_epoch(1)
    assert tokens(loader) == tokens(data) != first
    assert sorted(tokens(data)) == sorted(first) == sorted(LINE)
    assert tokens(dataset(path, window_size=2000, seed=1)) != first


def test_a_plain_transformers_model_keeps_packed_documents_apart(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=267, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    batch = next(iter(dataset(write_jsonl(tmp_path / "a.jsonl", TEXTS))))
    packed = model(**{k: batch[k] for k in ("input_ids", "position_ids", "labels")}, use_cache=False).loss
    rows = [torch.tensor([ids]) for ids in sequences_of(batch) if len(ids) > 1]
    apart = sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows)
    torch.testing.assert_close(packed * batch["targets"], apart)


def test_it_imports_neither_lightning_nor_torchaudio(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abc"])
    program = (
        f"import sys, lightning_llm; print(len(list(lightning_llm.PackedTextDataset({str(path)!r}, 'bytes'))), "
        "'lightning' in sys.modules, 'torchaudio' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "1 False False\n"


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.jsonl", lambda p: write_jsonl(p, [{"id": 1, "body": "x"}]), r"a.jsonl:1: .*found id, body.*text_field"),
        ("a.jsonl", lambda p: p.write_text('{"text": "a"}\n{"text": "b\n'), r"a.jsonl:2: .*1 of 2 .*max_bad_fraction"),
        ("a.jsonl", lambda p: write_jsonl(p, [[{"role": "user", "content": "hi"}]] * 2), r"a.jsonl:1: not text"),
        ("a.jsonl", lambda p: write_jsonl(p, ["", " "]), r"No record .*2 empty"),
        ("a.jsonl", lambda p: p.touch(), "it is empty"),
        ("a.npy", lambda p: np.save(p, np.array([1, EOS, 5000, EOS])), "a.npy:.*id 5000 is outside .* of 267"),
        ("a.pkl", lambda p: p.write_bytes(pickle.dumps([1, -100, EOS])), "id -100 is outside"),
        ("a.pkl", lambda p: p.write_bytes(pickle.dumps([Hostile(p.parent / "ran")])), r"a\.pkl"),
    ],
)
def test_bad_input_gets_one_message_before_any_batch_and_the_mended_file_then_works(tmp_path, name, write, message):
    write(tmp_path / name)
    for _ in range(2):
        with pytest.raises(UserError, match=message):
            next(iter(dataset(tmp_path / name)))
    assert not (tmp_path / "ran").exists()
    WRITERS[name](tmp_path / name)
    assert tokens(dataset(tmp_path / name, shuffle=False)) == LINE


def test_a_source_sets_its_own_limit_on_a_records_size(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["x" * 3000])
    with pytest.raises(UserError, match="max_record_size"):
        tokens(dataset(Source(path, max_record_size="2kB")))
    assert tokens(dataset(Source(path, max_record_size="4kB"), shuffle=False)) == ids_of("x" * 3000)


def test_text_field_names_the_field(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "no", "Body": "yes"}, {"body": 10}])
    assert tokens(dataset(Source(path, text_field="body"), shuffle=False)) == ids_of("yes") + ids_of("10")


@pytest.mark.parametrize("settings", [{"rank": 2, "world_size": 2}, {"world_size": 0}, {"max_bad_fraction": 2}])
def test_a_setting_out_of_range_is_refused_by_name(tmp_path, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        dataset(write_jsonl(tmp_path / "a.jsonl", ["x"]), **settings)


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("window_size", ["512MB", "400kB"])
def test_real_text_fills_its_batches_and_no_paragraph_that_fits_is_cut(real_data, tmp_path, window_size, isolate):
    lines = (real_data / "text" / "en" / "books-00.jsonl").read_bytes().splitlines()
    texts = {text for line in lines for text in json.loads(line)["text"].split("\n") if text.strip()}
    sizes = {"max_length": 1024, "batch_tokens": 4096, "window_size": window_size, "isolate_documents": isolate}
    batches = list(dataset(write_jsonl(tmp_path / "a.jsonl", sorted(texts)), **sizes))
    assert sum(batch["input_ids"].numel() for batch in batches[:-1]) >= 0.99 * 4096 * (len(batches) - 1)
    sequences = [ids for batch in batches for ids in sequences_of(batch)]
    ended = {
        tuple(ids[a + 1 : b + 1]) for ids in sequences for a, b in pairwise([-1, *np.flatnonzero(np.equal(ids, EOS))])
    }
    assert {tuple(ids) for ids in map(ids_of, texts) if len(ids) <= 1024} <= ended
