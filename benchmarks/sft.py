"""SFT on Alpaca records against TRL and transformers' `Trainer`, with the same labels from the same weights."""

import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import LORA_RANK, MODELS, new_model

SIZES = {"small": 48, "135M": 24}
CPU_BATCH_TOKENS = 512


def main(options: Options) -> None:
    records = chosen_records(options)
    if options.device == "cpu":
        # As for the peers, a larger batch gains nothing there.
        longest = max(len(row["input_ids"]) for row in tokenised(records, options))
        options = replace(options, batch_tokens=max(CPU_BATCH_TOKENS, longest))
    title = f"SFT of {MODELS[options.model]}{' with LoRA' * options.lora} on {len(records)} Alpaca records"
    shared.run(title, sides(options), records, *work(records, options), options)


def chosen_records(options: Options) -> Records:
    return shared.spread_over(json.loads((options.data / "chat" / "alpaca_en.json").read_bytes()), SIZES[options.model])


def sides(options: Options) -> dict[str, shared.Train]:
    trains: dict[str, shared.Train] = {OURS: partial(shared.train_ours, "SFT", options)}
    for size in shared.peer_batch_sizes(options):
        trains[f"TRL, batch size {size}"] = partial(with_trl, options, size)
        trains[f"Trainer, batch size {size}"] = partial(with_trainer, options, size)
    return trains


def work(records: Records, options: Options) -> tuple[int, int]:
    """Their tokens, and the useful FLOPs of an epoch."""
    labels, flops = [row["labels"] for row in tokenised(records, options)], Flops(new_model(options.model, "meta"))
    sizes = [(len(row), len(row) - row.count(-100)) for row in labels]
    if options.lora:
        return sum(map(len, labels)), sum(flops.training_with_lora(*size, LORA_RANK) for size in sizes)
    return sum(map(len, labels)), TRAINING * sum(flops.causal(*size) for size in sizes)


def tokenised(records: Records, options: Options) -> list[dict[str, Any]]:
    """The peers get their ids ready, with labels on the answer and its end token."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(options.tokenizer), []
    for record in records:
        question = [{"role": "user", "content": f"{record['instruction']}\n{record['input']}".removesuffix("\n")}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": record["output"]}])[
            "input_ids"
        ]
        labels = [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]
        rows.append({"input_ids": ids[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]})
    return rows


def with_trl(options: Options, size: int, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(**shared.peer_arguments(options, epochs, folder, size), max_length=MAX_LENGTH)
    rows, tokenizer = Dataset.from_list(tokenised(records, options)), AutoTokenizer.from_pretrained(options.tokenizer)
    return shared.train_peer(
        SFTTrainer(shared.policy(options), arguments, train_dataset=rows, processing_class=tokenizer),
        options,
    )


def with_trainer(
    options: Options, size: int, records: Records, epochs: int, folder: Path, **settings: Any
) -> tuple[float, float]:
    """On a GPU with flash-attn its batches have no padding."""
    from transformers import (
        AutoTokenizer,
        DataCollatorForSeq2Seq,
        DataCollatorWithFlattening,
        Trainer,
        TrainingArguments,
    )

    arguments = TrainingArguments(**shared.peer_arguments(options, epochs, folder, size) | settings)
    model = shared.policy(options)
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(options.tokenizer))
    if options.device == "cuda" and options.bf16 and find_spec("flash_attn"):
        model.set_attn_implementation("flash_attention_2")
        collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return shared.train_peer(Trainer(model, arguments, collator, tokenised(records, options)), options)
