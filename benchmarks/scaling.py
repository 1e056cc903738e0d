"""The time to prepare ten times as much data, as a ratio. Ten means that it grows in proportion."""

import csv
import json
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks._harness import Options
from lightning_llm import MLMDataModule, PretrainDataModule, SFTDataModule

SENTENCE = "It was the best of times, it was the worst, 1859. "
Writer = Callable[[Path, int], object]


def documents(count: int) -> list[dict[str, str]]:
    return [{"text": f"{number} {SENTENCE * 4}"} for number in range(count)]


def lines(records: Callable[[int], list[Any]]) -> Writer:
    return lambda path, size: path.write_text("".join(json.dumps(record) + "\n" for record in records(size)))


def table(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *((n, row["text"]) for n, row in enumerate(documents(count)))])


def turns(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[number % 2], "content": f"{number} {SENTENCE}"} for number in range(count)]


def broken_items(path: Path, count: int) -> None:
    path.write_text('[{"text": "a"}' + ', {"text": None}' * count + "]")


def masked(path: Path, **settings: Any) -> MLMDataModule:
    return MLMDataModule(path, mask_token="<mask>", **settings)


one_document = lines(lambda size: [{"text": SENTENCE * size}])
CASES: dict[str, tuple[Callable[..., Any], str, Writer, int]] = {
    "records, JSON lines": (PretrainDataModule, "a.jsonl", lines(documents), 10_000),
    "records, one JSON array": (
        PretrainDataModule,
        "a.json",
        lambda p, n: p.write_text(json.dumps(documents(n))),
        10_000,
    ),
    "records, CSV": (PretrainDataModule, "a.csv", table, 10_000),
    "records, pickle": (PretrainDataModule, "a.pkl", lambda p, n: p.write_bytes(pickle.dumps(documents(n))), 10_000),
    "broken items of an array": (PretrainDataModule, "a.json", broken_items, 5_000),
    "records, masked LM": (masked, "a.jsonl", lines(documents), 5_000),
    "records, SFT": (SFTDataModule, "a.jsonl", lines(lambda size: [{"messages": turns(2)}] * size), 500),
    "length of a document": (PretrainDataModule, "a.jsonl", one_document, 100_000),
    "length of a document, masked LM": (masked, "a.jsonl", one_document, 20_000),
    "length of an answer": (
        SFTDataModule,
        "a.jsonl",
        lines(lambda n: [{"prompt": "Q", "answer": SENTENCE * n}]),
        6_000,
    ),
    "turns of a conversation": (SFTDataModule, "a.jsonl", lines(lambda size: [{"messages": turns(size)}]), 3_000),
}


def seconds(kind: Callable[..., Any], path: Path) -> float:
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        data = kind(path, tokenizer="bytes", cache_dir=cache, max_bad_fraction=1)
        began = time.process_time()
        data.report()
        return time.process_time() - began


def main(options: Options) -> None:
    print(f"\n{'Ten times the':32} {'CPU seconds':>16} {'ratio':>6}")
    for title, (kind, name, write, size) in CASES.items():
        times = []
        for factor in (1, 10):
            write(options.scratch / name, size * factor)
            times.append(statistics.median(seconds(kind, options.scratch / name) for _ in range(options.repeats)))
        print(f"{title:32} {times[0]:6.2f} to {times[1]:6.2f} {times[1] / times[0]:6.1f}", flush=True)
