"""Masked-LM steps against transformers' `Trainer` with its collator, on the same chunks from the same weights."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks._training import time_ours, time_trainer
from benchmarks.harness import Options, Result, compare

TOKENIZER = "answerdotai/ModernBERT-base"
SMALL_MODERNBERT = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 8, "num_attention_heads": 4}
LENGTH = 512
CHUNKS_A_STEP = 8
STEPS = 4
TIMED_TOKENS = (STEPS - 1) * CHUNKS_A_STEP * LENGTH


def main(options: Options) -> None:
    sides = {"lightning_llm, 1,024 tokens a batch": partial(ours, options, 2)}
    for sparse in (False, True):
        note = ", sparse_prediction" if sparse else ""
        sides |= {f"Trainer, batch size {size}{note}": partial(peer, options, size, sparse) for size in (1, 2, 8)}
    results = compare(f"Masked LM on the small ModernBERT, {CHUNKS_A_STEP} x {LENGTH} tokens a step", sides, options)
    # Each side draws its own masks, so the losses agree only roughly. The tests compare them on equal masks.
    losses = [turn.check for turns in results.values() for turn in turns]
    assert max(losses) - min(losses) < 0.3, f"the losses of the last step differ: {losses}"


def new_model(sparse: bool = False) -> Any:
    import torch
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    torch.manual_seed(0)
    return ModernBertForMaskedLM(ModernBertConfig(**SMALL_MODERNBERT, sparse_prediction=sparse))


def data(options: Options, chunks: int) -> Any:
    from lightning_llm import MLMDataModule

    budget = {"batch_tokens": chunks * LENGTH, "batches_per_step": CHUNKS_A_STEP // chunks}
    return MLMDataModule(options.data / "text" / "en" / "books-00.jsonl", tokenizer=TOKENIZER, shuffle=False, **budget)


def ours(options: Options, chunks: int, folder: Path) -> Result:
    from lightning_llm import MLMModule

    seconds, loss = time_ours(partial(MLMModule, new_model()), data(options, chunks), STEPS, options, folder)
    return Result(seconds, TIMED_TOKENS, loss)


def peer(options: Options, batch_size: int, sparse: bool, folder: Path) -> Result:
    from transformers import DataCollatorForLanguageModeling

    source = data(options, 1)
    rows = islice(source.train_dataloader(), STEPS * CHUNKS_A_STEP)
    chunks = [{"input_ids": row["input_ids"].where(row["labels"] == -100, row["labels"])[0].tolist()} for row in rows]
    collator = DataCollatorForLanguageModeling(source.tokenizer, mlm_probability=0.3)
    shape = batch_size, CHUNKS_A_STEP // batch_size
    seconds, loss = time_trainer(new_model(sparse), chunks, collator, shape, STEPS, options, folder)
    return Result(seconds, TIMED_TOKENS, loss)
