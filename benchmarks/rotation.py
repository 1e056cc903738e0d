"""Training from a web server on loopback: how start-up and memory follow the corpus, and how long the trainer waits."""

import os
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks._harness import Options, Result, in_new_process
from benchmarks._models import TINY_LLAMA, TOKENIZER
from benchmarks._training import fit
from benchmarks.packing import write_corpus
from tests.harness.servers import Server, sha256

# The server's rate, as a multiple of what training consumes.
HEADROOM = 1.5


def main(options: Options) -> None:
    lines = write_corpus(options.data, options.scratch / "corpus.jsonl", 40).read_bytes().splitlines(keepends=True)
    with Server() as server:
        _growth(server, lines, options)
        _waiting(server, lines, options)


def _publish(server: Server, lines: list[bytes], files: int, size: int) -> list[str]:
    """`files` files of about `size` bytes each."""
    contents, remaining = {}, iter(lines)
    for number in range(files):
        content = bytearray()
        while len(content) < size:
            content += next(line for line in remaining if len(line) < size / 10)
        contents[f"{number}.jsonl"] = bytes(content)
        sha256(contents[f"{number}.jsonl"])
    server.commit(contents)
    return server.urls()


def _growth(server: Server, lines: list[bytes], options: Options) -> None:
    """A hub lists 200 files in one request, while each URL of a list takes a request of its own."""
    os.environ |= {k: v for k, v in server.environment(options.scratch).items() if k.startswith("MODELSCOPE")}
    for kind in ("a hub", "a list of URLs"):
        turns: dict[int, list[Result]] = {15: [], 150: []}
        for _ in range(options.repeats):
            for files, results in turns.items():
                urls = _publish(server, lines, files, 2_000_000)
                source = "ms://owner/name/*.jsonl" if kind == "a hub" else urls
                results.append(in_new_process(partial(first_step, options, source), options))
        print(f"\nFrom an empty cache to the first step, from {kind}, with a window of 15 MB")
        medians = [
            (statistics.median(r.seconds for r in results), statistics.median(r.peak_memory for r in results))
            for results in turns.values()
        ]
        for files, (seconds, memory) in zip(turns, medians, strict=True):
            print(f"{2 * files:4} MB  {seconds:6.2f} s  {memory / 1e6:6,.0f} MB")
        print(f"tenfold  {medians[1][0] / medians[0][0] - 1:+7.0%}  {medians[1][1] / medians[0][1] - 1:+9.0%}")


def _waiting(server: Server, lines: list[bytes], options: Options) -> None:
    urls = _publish(server, lines, 16, 150_000)
    free = in_new_process(partial(epoch, options, urls[:4]), options)
    server.bytes_per_second = HEADROOM * free.work / free.seconds
    throttled = in_new_process(partial(epoch, options, urls), options)
    print(f"\nFour windows from a server throttled to {HEADROOM} times what training consumes")
    print(f"the trainer waits for data {throttled.check / throttled.seconds:.2%} of {throttled.seconds:.0f} s")


def first_step(options: Options, urls: str | list[str], folder: Path) -> Result:
    from transformers import AutoTokenizer

    from lightning_llm import PretrainDataModule, PretrainModule

    tokenizer, ends = AutoTokenizer.from_pretrained(TOKENIZER), []
    began = time.perf_counter()
    data = PretrainDataModule(urls, tokenizer=tokenizer, max_length=256, batch_tokens=256, window_size="15.1MB")
    hooks = {"on_train_batch_end": lambda *_: ends.append(time.perf_counter())}
    fit(PretrainModule(model_config=TINY_LLAMA), data, options, folder, hooks, max_steps=20)
    return Result(ends[0] - began, 1)


def epoch(options: Options, urls: list[str], folder: Path) -> Result:
    """`check` is all the time between one batch's end and the next one's start, Lightning's own included."""
    import torch

    from lightning_llm import PretrainDataModule, PretrainModule

    # The other core is for the server and for preparing, as the CPUs beside a GPU would be.
    torch.set_num_threads(1)
    starts, ends, tokens = [], [], []

    def start(trainer: object, module: object, batch: dict, index: int) -> None:
        starts.append(time.perf_counter())
        tokens.append(batch["input_ids"].numel())

    hooks = {"on_train_batch_start": start, "on_train_batch_end": lambda *_: ends.append(time.perf_counter())}
    data = PretrainDataModule(urls, tokenizer="bytes", max_length=512, batch_tokens=8192, window_size="650kB")
    fit(PretrainModule(model_config=TINY_LLAMA), data, options, folder, hooks, max_epochs=1)
    waited = sum(start - end for end, start in zip(ends, starts[1:], strict=False))
    return Result(ends[-1] - starts[0], sum(tokens), waited)
