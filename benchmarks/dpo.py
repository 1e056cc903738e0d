"""One epoch of DPO on ShareGPT pairs against TRL, the reference's work included, from the same weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import CHAT_TOKENIZER, MODELS, new_model

SIZES = {"small": 16, "135M": 3}
SHORT_PAIR = 500
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def main(options: Options) -> None:
    records = json.loads((options.data / "preference" / "dpo_sharegpt_en.json").read_bytes())
    # TRL's default batch is sixteen padded sequences, and its memory follows the longest.
    short = [record for record, size in zip(records, lengths(records), strict=True) if sum(size[1:]) <= SHORT_PAIR]
    tuned = {f"TRL, batch size {size}": size for size in shared.peer_batch_sizes(options)}
    defaults = {"TRL, its defaults in float32": None}
    if options.model == "small":
        against(tuned, shared.spread_over(records, SIZES["small"]), "ShareGPT pairs", options)
        against(defaults, short[: shared.RECORDS_A_STEP], "short ShareGPT pairs", replace(options, repeats=1))
    else:
        against(tuned | defaults, short[: SIZES[options.model]], "short ShareGPT pairs", options)


def against(peers: Mapping[str, int | None], records: Records, what: str, options: Options) -> None:
    # Both libraries drop a pair whose prompt fills max_length, so it is no work for either.
    records = [record for record, (prompt, *_) in zip(records, lengths(records), strict=True) if prompt < MAX_LENGTH]
    trains = {OURS: partial(shared.train_ours, "DPO", options)}
    trains |= {name: partial(with_trl, options, size) for name, size in peers.items()}
    flops, tokens, forward = Flops(new_model(options.model)), 0, 0
    for prompt, chosen, rejected in lengths(records):
        tokens += chosen + rejected
        forward += flops.causal(chosen, chosen - prompt) + flops.causal(rejected, rejected - prompt, prompt - 1)
    title = f"DPO of {MODELS[options.model]} on {len(records)} {what}"
    shared.run(title, trains, records, tokens, (TRAINING + 1) * forward, options)


def as_text(records: Records) -> list[dict[str, str]]:
    """Given messages, TRL would also score the line break after the end token. Given text, it scores what we do."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(CHAT_TOKENIZER), []
    for record in records:
        messages = [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rows.append({"prompt": prompt} | {side: record[side]["value"] for side in ("chosen", "rejected")})
    return rows


def lengths(records: Records) -> list[list[int]]:
    """The tokens of each prompt, and of the prompt with each of its answers."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(CHAT_TOKENIZER).encode
    return [
        [len(encode(row["prompt"]))]
        + [min(len(encode(row["prompt"] + row[side])) + 1, MAX_LENGTH) for side in ("chosen", "rejected")]
        for row in as_text(records)
    ]


def with_trl(options: Options, size: int | None, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    arguments = DPOConfig(**shared.peer_arguments(options, epochs, folder, size), max_length=MAX_LENGTH)
    rows, tokenizer = Dataset.from_list(as_text(records)), AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    trainer = DPOTrainer(
        new_model(options.model), new_model(options.model), arguments, train_dataset=rows, processing_class=tokenizer
    )
    return shared.train_peer(trainer, options)
