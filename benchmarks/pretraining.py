"""Pretraining steps against transformers' `Trainer`, on the same blocks from the same weights."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks._training import time_ours, time_trainer
from benchmarks.harness import SMALL_LLAMA, TOKENIZER, Options, Result, compare

LENGTH = 512
BLOCKS_A_STEP = 8
STEPS = 4
TIMED_TOKENS = (STEPS - 1) * BLOCKS_A_STEP * LENGTH
DATA: dict[str, Any] = {"tokenizer": TOKENIZER, "max_length": LENGTH, "shuffle": False, "isolate_documents": False}


def main(options: Options) -> None:
    sides = {"lightning_llm, 1,024 tokens a batch": partial(ours, options, 2)}
    sides |= {f"Trainer, batch size {size}": partial(peer, options, size) for size in (1, 2, 8)}
    results = compare(f"Pretraining the small Llama, {BLOCKS_A_STEP} x {LENGTH} tokens a step", sides, options)
    losses = [turn.check for turns in results.values() for turn in turns]
    assert max(losses) - min(losses) < 1e-3, f"the losses of the last step differ: {losses}"


def new_model() -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL_LLAMA))


def ours(options: Options, blocks: int, folder: Path) -> Result:
    from lightning_llm import PretrainDataModule, PretrainModule

    budget = {"batch_tokens": blocks * LENGTH, "batches_per_step": BLOCKS_A_STEP // blocks}
    data = PretrainDataModule(options.data / "text" / "en", **DATA, **budget)
    seconds, loss = time_ours(partial(PretrainModule, new_model()), data, STEPS, options, folder)
    return Result(seconds, TIMED_TOKENS, loss)


def peer(options: Options, batch_size: int, folder: Path) -> Result:
    from lightning_llm import PackedTextDataset

    rows = islice(PackedTextDataset(options.data / "text" / "en", **DATA, batch_tokens=LENGTH), STEPS * BLOCKS_A_STEP)
    blocks = [{"input_ids": row["input_ids"][0], "labels": row["input_ids"][0]} for row in rows]
    shape = batch_size, BLOCKS_A_STEP // batch_size
    seconds, loss = time_trainer(new_model(), blocks, None, shape, STEPS, options, folder)
    return Result(seconds, TIMED_TOKENS, loss)
