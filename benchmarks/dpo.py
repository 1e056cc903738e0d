"""One epoch of DPO on ShareGPT pairs against TRL, the reference's work included, from the same weights."""

import json
from functools import partial
from pathlib import Path

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import MODELS, new_model

SIZES = {"small": 16, "135M": 8}
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def main(options: Options) -> None:
    records = chosen_records(options)
    trains = {OURS: partial(shared.train_ours, "DPO", options)}
    trains |= {f"TRL, batch size {size}": partial(with_trl, options, size) for size in shared.peer_batch_sizes(options)}
    title = f"DPO of {MODELS[options.model]} on {len(records)} ShareGPT pairs"
    shared.run(title, trains, records, *work(records, options), options)


def chosen_records(options: Options) -> Records:
    """From all over the file, among the pairs that fit. The libraries would cut or drop a longer one differently."""
    records = json.loads((options.data / "preference" / "dpo_sharegpt_en.json").read_bytes())
    sized = zip(records, lengths(records, options), strict=True)
    return shared.spread_over([record for record, sizes in sized if max(sizes) < MAX_LENGTH], SIZES[options.model])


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


def with_trl(
    options: Options, size: int, records: Records, epochs: int, folder: Path, precompute: bool = False
) -> tuple[float, float]:
    """If it is to `precompute` the reference's scores, it keeps no second model."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    settings = shared.peer_arguments(options, epochs, folder, size)
    arguments = DPOConfig(**settings, max_length=MAX_LENGTH, precompute_ref_log_probs=precompute)
    rows, tokenizer = Dataset.from_list(as_text(records, options)), AutoTokenizer.from_pretrained(options.tokenizer)
    models = shared.policy(options), None if precompute else shared.policy(options)
    return shared.train_peer(DPOTrainer(*models, arguments, train_dataset=rows, processing_class=tokenizer), options)
