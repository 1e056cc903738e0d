"""Masked-LM steps against transformers' `Trainer` with its collator, on the same chunks from the same weights."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks._harness import OURS, Options, Result, compare, require_same
from benchmarks._limit import TRAINING, Flops
from benchmarks._training import LEARNING_RATE, peer_arguments, time_peer_steps, time_steps

TOKENIZER = "answerdotai/ModernBERT-base"
SMALL_MODERNBERT = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 8, "num_attention_heads": 4}
LENGTH = 512
MASKED_SHARE = 0.3
CHUNKS_A_STEP = 8
CHUNKS_A_BATCH = 2
STEPS = 3
TIMED_TOKENS = (STEPS - 1) * CHUNKS_A_STEP * LENGTH


def main(options: Options) -> None:
    flops = TRAINING * Flops(new_model()).masked(LENGTH, round(MASKED_SHARE * (LENGTH - 2))) / LENGTH
    sides = {OURS: partial(ours, options)}
    sides |= {f"Trainer, sparse_prediction, batch size {size}": partial(peer, options, size) for size in (1, 2, 8)}
    title = f"Masked LM on the small ModernBERT, {CHUNKS_A_STEP} x {LENGTH} tokens a step"
    require_same("The last loss", compare(title, sides, options, flops=flops))


def new_model() -> Any:
    import torch
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    torch.manual_seed(0)
    return ModernBertForMaskedLM(ModernBertConfig(**SMALL_MODERNBERT, sparse_prediction=True))


def new_data(options: Options) -> Any:
    from lightning_llm import MLMDataModule

    budget = {"batch_tokens": CHUNKS_A_BATCH * LENGTH, "batches_per_step": CHUNKS_A_STEP // CHUNKS_A_BATCH}
    return MLMDataModule(options.data / "text" / "en" / "books-00.jsonl", tokenizer=TOKENIZER, shuffle=False, **budget)


def ours(options: Options, folder: Path) -> Result:
    from lightning_llm import MLMModule

    module = MLMModule(new_model(), learning_rate=LEARNING_RATE)
    seconds, metrics = time_steps(module, new_data(options), STEPS, options, folder)
    return Result(seconds, TIMED_TOKENS, metrics["loss"])


def peer(options: Options, batch_size: int, folder: Path) -> Result:
    """Its collator draws masks, and ours then take their place, so that the losses can be compared."""
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, default_data_collator

    data = new_data(options)
    records = [
        {"input_ids": ids, "labels": labels}
        for row in islice(data.train_dataloader(), STEPS * CHUNKS_A_STEP // CHUNKS_A_BATCH)
        for ids, labels in zip(row["input_ids"].view(-1, LENGTH), row["labels"].view(-1, LENGTH), strict=True)
    ]
    collator = DataCollatorForLanguageModeling(data.tokenizer, mlm_probability=MASKED_SHARE)

    def collate(rows: list[Any]) -> Any:
        return dict(collator([{"input_ids": row["input_ids"].tolist()} for row in rows])) | default_data_collator(rows)

    arguments = TrainingArguments(**peer_arguments(options, folder, batch_size, CHUNKS_A_STEP), max_steps=STEPS)
    seconds, metrics = time_peer_steps(Trainer(new_model(), arguments, collate, records), options)
    return Result(seconds, TIMED_TOKENS, metrics["loss"])
