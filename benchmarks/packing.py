"""From raw text to packed tokens, with an empty cache, against `datasets.map`."""

import json
import os
import time
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.harness import TOKENIZER, Options, Result, compare

COPIES = 12
LENGTH = 1024


def main(options: Options) -> None:
    corpus = write_corpus(options.data, options.scratch / "corpus.jsonl", COPIES)
    sides = {
        "lightning_llm": partial(ours, corpus),
        "datasets.map": partial(peer, corpus, None),
        f"datasets.map, {os.cpu_count()} processes": partial(peer, corpus, os.cpu_count()),
    }
    results = compare(f"Raw text to packed tokens, {corpus.stat().st_size / 1e6:.0f} MB", sides, options)
    assert len({(turn.work, turn.check) for turns in results.values() for turn in turns}) == 1, "the tokens differ"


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


def peer(corpus: Path, processes: int | None, folder: Path) -> Result:
    """Tokenises and packs in one batched pass, which is its fastest form."""
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def pack(records: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
        documents = tokenizer(records["text"], return_attention_mask=False)["input_ids"]
        line = np.fromiter(chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in documents), np.int32)
        return {"input_ids": [line[start : start + LENGTH] for start in range(0, len(line), LENGTH)]}

    began = time.perf_counter()
    raw = Dataset.from_json(str(corpus), cache_dir=str(folder))
    packed = raw.map(pack, batched=True, remove_columns="text", num_proc=processes)
    seconds = time.perf_counter() - began
    ids = packed.data["input_ids"].combine_chunks().flatten().to_numpy()
    return Result(seconds, len(ids), int(ids.sum(dtype=np.int64)))
