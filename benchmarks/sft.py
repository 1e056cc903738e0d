"""SFT on Alpaca records against TRL and transformers' `Trainer`, with the same labels from the same weights."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, TOKENIZER, Records
from benchmarks.harness import Options
from benchmarks.pretraining import new_model

RECORDS = 48


def main(options: Options) -> None:
    records = shared.spread(options.data / "chat" / "alpaca_en.json", RECORDS)
    trains = {"lightning_llm": partial(shared.train_ours, "SFT", options)}
    for size in shared.peer_batch_sizes(options):
        trains[f"TRL, batch size {size}"] = partial(with_trl, options, size)
        trains[f"Trainer, batch size {size}"] = partial(with_trainer, options, size)
    trains["TRL, its defaults in float32"] = partial(with_trl, options, None)
    trains["Trainer, its defaults"] = partial(with_trainer, options, None)
    tokens = sum(len(row["input_ids"]) for row in tokenised(records))
    sides = {name: partial(shared.measure, train, records, tokens) for name, train in trains.items()}
    shared.run(f"SFT of the small Llama on {RECORDS} Alpaca records", sides, options, "tokens")


def tokenised(records: Records) -> list[dict[str, Any]]:
    """The peers get their ids ready, with labels on the answer and its end token."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(TOKENIZER), []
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
    rows, tokenizer = Dataset.from_list(tokenised(records)), AutoTokenizer.from_pretrained(TOKENIZER)
    return shared.train_peer(
        SFTTrainer(new_model(), arguments, train_dataset=rows, processing_class=tokenizer), options
    )


def with_trainer(
    options: Options, size: int | None, records: Records, epochs: int, folder: Path
) -> tuple[float, float]:
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

    arguments = TrainingArguments(**shared.peer_arguments(options, epochs, folder, size))
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(TOKENIZER))
    return shared.train_peer(Trainer(new_model(), arguments, collator, tokenised(records)), options)
