"""One epoch of a reward model on ShareGPT pairs against TRL, from the same weights."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import _finetuning as shared
from benchmarks._finetuning import MAX_LENGTH, Records
from benchmarks._harness import OURS, Options
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import MODELS, new_model
from benchmarks.dpo import ROLES, SIZES, chosen_records, lengths

__all__ = ["SIZES", "main"]


def main(options: Options) -> None:
    records = chosen_records(options)
    trains = {OURS: partial(shared.train_ours, "Reward", options)}
    trains |= {f"TRL, batch size {size}": partial(with_trl, options, size) for size in shared.peer_batch_sizes(options)}
    title = f"A reward model from {MODELS[options.model]} on {len(records)} ShareGPT pairs"
    shared.run(title, trains, records, *work(records, options), options)


def work(records: Records, options: Options) -> tuple[int, int]:
    """Their tokens, and the useful FLOPs of an epoch. The line break after the end token is read too."""
    flops, tokens, forward = Flops(new_model(options.model, "meta")), 0, 0
    for prompt, chosen, rejected in lengths(records, options):
        tokens += chosen + rejected + 2
        forward += flops.causal(chosen + 1, 0) + flops.causal(rejected + 1, 0, prompt - 1)
    return tokens, TRAINING * forward


def as_conversations(record: dict[str, Any]) -> dict[str, Any]:
    def messages(turns: Records) -> Records:
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]

    return {side: messages([*record["conversations"], record[side]]) for side in ("chosen", "rejected")}


def with_trl(options: Options, size: int, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import RewardConfig, RewardTrainer

    settings = shared.peer_arguments(options, epochs, folder, size)
    arguments = RewardConfig(**settings, max_length=MAX_LENGTH, pad_to_multiple_of=None)
    rows, tokenizer = (
        Dataset.from_list(list(map(as_conversations, records))),
        AutoTokenizer.from_pretrained(options.tokenizer),
    )
    model = new_model(options.model, options.device, scores=True)
    return shared.train_peer(RewardTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer), options)
