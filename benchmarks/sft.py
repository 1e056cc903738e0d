"""SFT on Alpaca records against TRL and transformers' `Trainer`, with the same labels from the same weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import CHAT_TOKENIZER, MODELS, new_model

SIZES = {"small": 48, "135M": 24}


def main(options: Options) -> None:
    tuned, defaults = {}, {}
    for size in shared.peer_batch_sizes(options):
        tuned[f"TRL, batch size {size}"] = partial(with_trl, options, size)
        tuned[f"Trainer, batch size {size}"] = partial(with_trainer, options, size)
    defaults["TRL, its defaults in float32"] = partial(with_trl, options, None)
    defaults["Trainer, its defaults"] = partial(with_trainer, options, None)
    if options.model == "small":
        against(tuned | defaults, SIZES["small"], options)
    else:
        against(tuned, SIZES[options.model], options)
        # One padded batch takes them minutes.
        against(defaults, shared.RECORDS_A_STEP, replace(options, repeats=1))


def against(peers: Mapping[str, shared.Train], count: int, options: Options) -> None:
    records = shared.spread_over(json.loads((options.data / "chat" / "alpaca_en.json").read_bytes()), count)
    labels, flops = [row["labels"] for row in tokenised(records)], Flops(new_model(options.model))
    useful = TRAINING * sum(flops.causal(len(row), len(row) - row.count(-100)) for row in labels)
    trains = {OURS: partial(shared.train_ours, "SFT", options), **peers}
    title = f"SFT of {MODELS[options.model]} on {count} Alpaca records"
    shared.run(title, trains, records, sum(map(len, labels)), useful, options)


def tokenised(records: Records) -> list[dict[str, Any]]:
    """The peers get their ids ready, with labels on the answer and its end token."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(CHAT_TOKENIZER), []
    for record in records:
        question = [{"role": "user", "content": f"{record['instruction']}\n{record['input']}".removesuffix("\n")}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": record["output"]}])[
            "input_ids"
        ]
        labels = [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]
        rows.append({"input_ids": ids[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]})
    return rows


def with_trl(options: Options, size: int | None, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(**shared.peer_arguments(options, epochs, folder, size), max_length=MAX_LENGTH)
    rows, tokenizer = Dataset.from_list(tokenised(records)), AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    return shared.train_peer(
        SFTTrainer(new_model(options.model), arguments, train_dataset=rows, processing_class=tokenizer), options
    )


def with_trainer(
    options: Options, size: int | None, records: Records, epochs: int, folder: Path
) -> tuple[float, float]:
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

    arguments = TrainingArguments(**shared.peer_arguments(options, epochs, folder, size))
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(CHAT_TOKENIZER))
    return shared.train_peer(Trainer(new_model(options.model), arguments, collator, tokenised(records)), options)
