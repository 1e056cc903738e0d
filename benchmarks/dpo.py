"""One epoch of DPO on ShareGPT pairs against TRL, the reference's work included, from the same weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, TOKENIZER, Records
from benchmarks.harness import Options
from benchmarks.pretraining import new_model

PAIRS = 16
SHORT_PAIR = 500
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def main(options: Options) -> None:
    path = options.data / "preference" / "dpo_sharegpt_en.json"
    tuned = {f"TRL, batch size {size}": size for size in shared.peer_batch_sizes(options)}
    against(tuned, shared.spread(path, PAIRS), "ShareGPT pairs", options)
    # TRL's default batch is sixteen padded sequences, and its memory follows the longest.
    records = json.loads(path.read_bytes())
    short = [record for record, size in zip(records, sizes(records), strict=True) if 0 < size <= SHORT_PAIR]
    defaults = {"TRL, its defaults in float32": None}
    against(defaults, short[: shared.RECORDS_A_STEP], "short ShareGPT pairs", replace(options, repeats=1))


def against(peers: Mapping[str, int | None], records: Records, what: str, options: Options) -> None:
    # Both libraries drop a pair whose prompt fills max_length, so it is no work for either.
    kept = [(record, size) for record, size in zip(records, sizes(records), strict=True) if size]
    records, tokens = [record for record, _ in kept], sum(size for _, size in kept)
    trains = {"lightning_llm": partial(shared.train_ours, "DPO", options)}
    trains |= {name: partial(with_trl, options, size) for name, size in peers.items()}
    sides = {name: partial(shared.measure, train, records, tokens) for name, train in trains.items()}
    shared.run(f"DPO of the small Llama on {len(records)} {what}", sides, options, "tokens")


def as_text(records: Records) -> list[dict[str, str]]:
    """Given messages, TRL would also score the line break after the end token. Given text, it scores what we do."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(TOKENIZER), []
    for record in records:
        messages = [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rows.append({"prompt": prompt} | {side: record[side]["value"] for side in ("chosen", "rejected")})
    return rows


def sizes(records: Records) -> list[int]:
    """The tokens of both sides of each pair, or 0 if its prompt leaves no room."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(TOKENIZER).encode
    return [
        sum(min(len(encode(row["prompt"] + row[side])) + 1, MAX_LENGTH) for side in ("chosen", "rejected"))
        * (len(encode(row["prompt"])) < MAX_LENGTH)
        for row in as_text(records)
    ]


def with_trl(options: Options, size: int | None, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    arguments = DPOConfig(**shared.peer_arguments(options, epochs, folder, size), max_length=MAX_LENGTH)
    rows, tokenizer = Dataset.from_list(as_text(records)), AutoTokenizer.from_pretrained(TOKENIZER)
    trainer = DPOTrainer(new_model(), new_model(), arguments, train_dataset=rows, processing_class=tokenizer)
    return shared.train_peer(trainer, options)
