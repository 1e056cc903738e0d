"""What `dedup: near` and `decontaminate` add to preparing a corpus, and how `near` grows with the corpus."""

import json
import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._harness import OURS, Options, Result, compare, speed_up
from benchmarks._models import TOKENIZER

COPIES = 4
WINDOW = "16MB"


def main(options: Options) -> None:
    small, large = (write_corpus(options.data, options.scratch / f"{n}", n) for n in (COPIES, 10 * COPIES))
    benchmark = options.data / "math" / "gsm8k_test.jsonl"
    sides = {
        f"{OURS}, exact": partial(first_epoch, large, {}),
        f"{OURS}, near": partial(first_epoch, large, {"dedup": "near"}),
        f"{OURS}, decontaminate": partial(first_epoch, large, {"decontaminate": benchmark}),
        f"{OURS}, near, a tenth": partial(first_epoch, small, {"dedup": "near"}),
    }
    exact, near, clean, tenth = compare(f"From raw text to windows of {WINDOW}", sides, options).values()
    print(f"near takes {speed_up(exact, near)} the time of exact, and decontaminate {speed_up(exact, clean)}")
    growth = statistics.median(whole.seconds / part.seconds for whole, part in zip(near, tenth, strict=True))
    print(f"With near, {size_of(large)} take {growth:.1f}x as long as {size_of(small)}")


def size_of(corpus: Path) -> str:
    return f"{sum(path.stat().st_size for path in corpus.iterdir()) / 1e6:.0f} MB"


def write_corpus(data: Path, folder: Path, copies: int) -> Path:
    """The English text in another order of words for each file, so that every document goes into the index."""
    files = sorted((data / "text" / "en").glob("*.jsonl"))
    texts = [json.loads(line)["text"].split(" ") for file in files for line in file.read_bytes().splitlines()]
    words, edges = np.array([word for text in texts for word in text], object), np.cumsum([0, *map(len, texts)])
    folder.mkdir()
    for copy in range(copies):
        own = np.random.default_rng(copy).permutation(words).tolist()
        lines = (json.dumps({"text": " ".join(own[start:stop])}) + "\n" for start, stop in pairwise(edges))
        (folder / f"{copy}.jsonl").write_text("".join(lines))
    return folder


def first_epoch(corpus: Path, settings: dict[str, Any], folder: Path) -> Result:
    """With an empty cache: tokenising, and all that decides which records are kept."""
    from transformers import AutoTokenizer

    from lightning_llm import PretrainDataModule

    data = PretrainDataModule(
        corpus, tokenizer=AutoTokenizer.from_pretrained(TOKENIZER), window_size=WINDOW, **settings
    )
    began = time.perf_counter()
    report = data.report()
    return Result(time.perf_counter() - began, report["tokens"])
