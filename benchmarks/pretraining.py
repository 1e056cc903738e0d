"""Pretraining steps against transformers' `Trainer`, on the same blocks from the same weights."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._harness import OURS, Options, Result, compare, require_same
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import MODELS, new_model
from benchmarks._training import LEARNING_RATE, peer_arguments, time_peer_steps, time_steps


class Size(NamedTuple):
    length: int
    blocks_a_step: int
    steps: int

    @property
    def timed_tokens(self) -> int:
        return (self.steps - 1) * self.blocks_a_step * self.length


SIZES = {"small": Size(512, 8, 3), "135M": Size(128, 8, 2)}
DATA: dict[str, Any] = {"shuffle": False, "dedup": False}


def main(options: Options) -> None:
    size = SIZES[options.model]
    our_side, their_side = (
        partial(ours, options, size, options.batch_tokens // size.length),
        partial(peer, options, size),
    )
    sides = {OURS: our_side} | {f"Trainer, batch size {count}": partial(their_side, count) for count in (2, 4, 8)}
    if options.model == "small":
        sides[f"{OURS}, torch_compile"] = partial(our_side, torch_compile=True)
        sides["Trainer, batch size 2, torch_compile"] = partial(their_side, 2, torch_compile=True)
    title = f"Pretraining {MODELS[options.model]}, {size.blocks_a_step} x {size.length} tokens a step"
    require_same("The last loss", compare(title, sides, options, flops=flops_a_token(options, size)))


def flops_a_token(options: Options, size: Size) -> float:
    return TRAINING * Flops(new_model(options.model, "meta")).causal(size.length, size.length - 1) / size.length


def blocks_of(options: Options, size: Size) -> Any:
    """The start of the text as full blocks, [blocks, length], so that no side pads or packs."""
    import torch

    from lightning_llm import PackedTextDataset

    wanted, rows = size.steps * size.blocks_a_step * size.length, []
    for row in PackedTextDataset(options.data / "text" / "en", options.tokenizer, max_length=size.length, **DATA):
        rows.append(row["input_ids"][0])
        if sum(map(len, rows)) >= wanted:
            break
    return torch.cat(rows)[:wanted].view(-1, size.length)


def ours(options: Options, size: Size, blocks: int, folder: Path, **settings: Any) -> Result:
    from lightning_llm import PretrainDataModule, PretrainModule

    budget = {"batch_tokens": blocks * size.length, "batches_per_step": size.blocks_a_step // blocks}
    records = [{"input_ids": block.tolist()} for block in blocks_of(options, size)]
    data = PretrainDataModule(records, tokenizer=options.tokenizer, max_length=size.length, **DATA, **budget)
    module = PretrainModule(new_model(options.model, options.device), learning_rate=LEARNING_RATE, **settings)
    seconds, metrics = time_steps(module, data, size.steps, options, folder)
    return Result(seconds, size.timed_tokens, metrics["loss"])


def peer(options: Options, size: Size, blocks: int, folder: Path, **settings: Any) -> Result:
    """Its blocks are ready in memory."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(**peer_arguments(options, folder, blocks, size.blocks_a_step), **settings)
    arguments.max_steps, records = (
        size.steps,
        [{"input_ids": block, "labels": block} for block in blocks_of(options, size)],
    )
    seconds, metrics = time_peer_steps(
        Trainer(new_model(options.model, options.device), arguments, None, records), options
    )
    return Result(seconds, size.timed_tokens, metrics["loss"])
