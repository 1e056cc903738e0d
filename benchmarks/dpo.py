"""One epoch of DPO on ShareGPT pairs against TRL, the reference's work included, from the same weights."""

import json
from functools import partial
from pathlib import Path

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import MODELS, new_model

SIZES = {"small": 16, "135M": 3}
SHORT_PAIR = 500
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def main(options: Options) -> None:
    records = json.loads((options.data / "preference" / "dpo_sharegpt_en.json").read_bytes())
    if options.model == "small":
        records, what = shared.spread_over(records, SIZES["small"]), "ShareGPT pairs"
    else:
        sized = zip(records, lengths(records, options), strict=True)
        records = [record for record, size in sized if sum(size[1:]) <= SHORT_PAIR][: SIZES[options.model]]
        what = "short ShareGPT pairs"
    # Both libraries drop a pair whose prompt fills max_length, so it is no work for either.
    records = [
        record for record, (prompt, *_) in zip(records, lengths(records, options), strict=True) if prompt < MAX_LENGTH
    ]
    trains = {OURS: partial(shared.train_ours, "DPO", options)}
    trains |= {f"TRL, batch size {size}": partial(with_trl, options, size) for size in shared.peer_batch_sizes(options)}
    title = f"DPO of {MODELS[options.model]} on {len(records)} {what}"
    shared.run(title, trains, records, *work(records, options), options)


def work(records: Records, options: Options) -> tuple[int, int]:
    """Their tokens, and the useful FLOPs of an epoch with the reference's."""
    flops, tokens, forward = Flops(new_model(options.model, "meta")), 0, 0
    for prompt, chosen, rejected in lengths(records, options):
        tokens += chosen + rejected
        forward += flops.causal(chosen, chosen - prompt) + flops.causal(rejected, rejected - prompt, prompt - 1)
    return tokens, (TRAINING + 1) * forward


def as_text(records: Records, options: Options) -> list[dict[str, str]]:
    """Given messages, TRL would also score the line break after the end token. Given text, it scores what we do."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(options.tokenizer), []
    for record in records:
        messages = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rows.append({"prompt": prompt} | {side: record[side]["value"] for side in ("chosen", "rejected")})
    return rows


def lengths(records: Records, options: Options) -> list[list[int]]:
    """The tokens of each prompt, and of the prompt with each of its answers."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(options.tokenizer).encode
    return [
        [len(encode(row["prompt"]))]
        + [min(len(encode(row["prompt"] + row[side])) + 1, MAX_LENGTH) for side in ("chosen", "rejected")]
        for row in as_text(records, options)
    ]


def with_trl(options: Options, size: int, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    arguments = DPOConfig(**shared.peer_arguments(options, epochs, folder, size), max_length=MAX_LENGTH)
    rows, tokenizer = Dataset.from_list(as_text(records, options)), AutoTokenizer.from_pretrained(options.tokenizer)
    trainer = DPOTrainer(
        new_model(options.model, options.device),
        new_model(options.model, options.device),
        arguments,
        train_dataset=rows,
        processing_class=tokenizer,
    )
    return shared.train_peer(trainer, options)
