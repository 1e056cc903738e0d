"""From raw text to packed tokens, with an empty cache, against `datasets.map` and LitData's `optimize`."""

import json
import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._harness import OURS, Options, Result, compare
from benchmarks._models import TOKENIZER

COPIES = 12
LENGTH = 1024


def main(options: Options) -> None:
    """At two sizes, because building the tokenizers takes us a fixed time."""
    for copies in (COPIES, 4 * COPIES):
        compare_on(write_corpus(options.data, options.scratch / "corpus.jsonl", copies), options)


def compare_on(corpus: Path, options: Options) -> None:
    sides = {
        OURS: partial(ours, corpus),
        "datasets.map": partial(with_datasets, corpus, None),
        f"datasets.map, {os.cpu_count()} processes": partial(with_datasets, corpus, os.cpu_count()),
        f"LitData, {os.cpu_count()} workers": partial(with_litdata, corpus, os.cpu_count()),
    }
    results = compare(f"Raw text to packed tokens, {corpus.stat().st_size / 1e6:.0f} MB", sides, options)
    if len({(turn.work, turn.check) for turns in results.values() for turn in turns}) > 1:
        raise SystemExit(f"The tokens differ: {results}")
    print(f"On every side: {results[OURS][0].work:,} tokens, with the same sum")


def write_corpus(data: Path, path: Path, copies: int) -> Path:
    """The English text several times over. A number makes each copy a document of its own."""
    files = sorted((data / "text" / "en").glob("*.jsonl"))
    texts = [json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()]
    with path.open("w") as file:
        file.writelines(json.dumps({"text": f"{copy}. {text}"}) + "\n" for copy in range(copies) for text in texts)
    return path


def ours(corpus: Path, folder: Path) -> Result:
    """Also deduplicates, shuffles and builds every batch, none of which the peer is asked to do."""
    from transformers import AutoTokenizer

    from lightning_llm import PackedTextDataset

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    began = time.perf_counter()
    count = checksum = 0
    for batch in PackedTextDataset(corpus, tokenizer, max_length=LENGTH, batch_tokens=16 * LENGTH):
        count += batch["input_ids"].numel()
        checksum += int(batch["input_ids"].numpy().sum())
    return Result(time.perf_counter() - began, count, checksum)


def with_datasets(corpus: Path, processes: int | None, folder: Path) -> Result:
    """Tokenises and packs in one batched pass, which is its fastest form."""
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def pack(records: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
        line = _end_to_end(tokenizer, records["text"])
        return {"input_ids": [line[start : start + LENGTH] for start in range(0, len(line), LENGTH)]}

    began = time.perf_counter()
    raw = Dataset.from_json(str(corpus), cache_dir=str(folder))
    packed = raw.map(pack, batched=True, remove_columns="text", num_proc=processes)
    seconds = time.perf_counter() - began
    ids = packed.data["input_ids"].combine_chunks().flatten().to_numpy()
    return Result(seconds, len(ids), int(ids.sum(dtype=np.int64)))


def with_litdata(corpus: Path, workers: int, folder: Path) -> Result:
    """Its workers are forked, so that they import nothing, and write blocks of many documents at a time."""
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "DATA_OPTIMIZER_CACHE_FOLDER": str(folder / "chunks")}
    os.environ |= {"DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(folder / "inputs")}
    from litdata import TokensLoader, optimize
    from transformers import AutoTokenizer

    encode = partial(_share_of, corpus, AutoTokenizer.from_pretrained(TOKENIZER), workers)
    settings = {"chunk_bytes": "64MB", "item_loader": TokensLoader(), "start_method": "fork", "verbose": False}
    began = time.perf_counter()
    optimize(encode, list(range(workers)), output_dir=str(folder / "out"), num_workers=workers, **settings)
    seconds = time.perf_counter() - began
    return Result(seconds, *_tokens_of(folder / "out"))


def _share_of(corpus: Path, tokenizer: Any, workers: int, worker: int) -> Iterator[np.ndarray]:
    with corpus.open("rb") as file:
        lines = islice(file, worker, None, workers)
        while texts := [json.loads(line)["text"] for line in islice(lines, 1000)]:
            yield _end_to_end(tokenizer, texts)


def _end_to_end(tokenizer: Any, texts: list[str]) -> np.ndarray:
    documents = tokenizer(texts, return_attention_mask=False)["input_ids"]
    return np.fromiter(chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in documents), np.int32)


def _tokens_of(folder: Path) -> tuple[int, int]:
    """Their count and sum. LitData's own reader drops the tail of each chunk, whose file ends in its tokens."""
    chunks = json.loads((folder / "index.json").read_bytes())["chunks"]
    ids = np.concatenate([np.fromfile(folder / chunk["filename"], np.int32)[-chunk["dim"] :] for chunk in chunks])
    return len(ids), int(ids.sum(dtype=np.int64))
