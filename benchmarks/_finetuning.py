"""What the SFT, DPO and reward benchmarks share. Each side trains twice from the same weights.

First it takes two steps on the two shortest records. The second loss follows from the first step's gradient, and all
sides must agree on it. Then, warmed up, it is timed over one epoch of the records, in about as many steps as the rest.
"""

import gc
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import _training
from benchmarks._harness import Options, Result, StepClock, compare, require_same
from benchmarks._models import new_model, with_adapter

MAX_LENGTH = 1024
LEARNING_RATE = 1e-5

Records = list[dict[str, Any]]
Train = Callable[[Records, int, Path], tuple[float, float]]
"""From records, epochs and a folder to the seconds of training and its last loss."""


def spread_over(records: Records, count: int) -> Records:
    return [records[number * len(records) // count] for number in range(count)]


def policy(options: Options, scores: bool = False) -> Any:
    model = new_model(options.model, options.device, scores)
    return with_adapter(model) if options.lora else model


def run(title: str, trains: Mapping[str, Train], records: Records, tokens: int, flops: int, options: Options) -> None:
    sides = {name: partial(measure, train, records, tokens) for name, train in trains.items()}
    require_same("The loss after one step", compare(title, sides, options, flops=flops / tokens), 1e-3)


def train_ours(
    task: str, options: Options, records: Records, epochs: int, folder: Path, **model_settings: Any
) -> tuple[float, float]:
    import lightning_llm
    from examples.weighted_sft import WeightedData, WeightedSFT

    if task == "Weighted":
        new_module, new_data = WeightedSFT, WeightedData
    elif task == "Reward":
        new_module, new_data = lightning_llm.RewardModule, lightning_llm.DPODataModule
    else:
        new_module, new_data = (getattr(lightning_llm, task + kind) for kind in ("Module", "DataModule"))
    folder.mkdir()
    (path := folder / "records.json").write_text(json.dumps(records))
    settings = {
        "tokenizer": options.tokenizer,
        "max_length": min(MAX_LENGTH, options.batch_tokens),
        "batch_tokens": options.batch_tokens,
        "shuffle": False,
    }
    batches = sum(1 for _ in new_data(path, **settings).train_dataloader())
    data = new_data(
        path, **settings, batches_per_step=math.ceil(batches / math.ceil(len(records) / options.records_a_step))
    )
    clock = StepClock(options.device)
    model = policy(options, scores=task == "Reward")
    module = new_module(
        model, learning_rate=LEARNING_RATE, gradient_checkpointing=options.checkpointing, **model_settings
    )
    hooks = {"on_train_start": clock.tick, "on_train_end": clock.tick}
    metrics = _training.fit(module, data, options, folder, hooks, max_epochs=epochs)
    return clock.seconds, metrics["loss"]


def peer_arguments(options: Options, epochs: int, folder: Path, batch_size: int) -> dict[str, Any]:
    own = {"num_train_epochs": epochs, "learning_rate": LEARNING_RATE}
    return _training.peer_arguments(options, folder, batch_size, options.records_a_step) | own


def train_peer(trainer: Any, options: Options) -> tuple[float, float]:
    clock = StepClock(options.device)
    metrics = _training.fit_peer(trainer, {"on_train_begin": clock.tick, "on_train_end": clock.tick})
    return clock.seconds, metrics["loss"]


def peer_batch_sizes(options: Options) -> tuple[int, ...]:
    """On a CPU, padding costs more than a larger batch saves."""
    return (1,) if options.device == "cpu" else (1, 2, 4, 8)


def measure(train: Train, records: Records, tokens: int, folder: Path) -> Result:
    _, loss = train(sorted(records, key=lambda record: len(str(record)))[:2], 2, folder / "check")
    gc.collect()
    seconds, _ = train(records, 1, folder / "timed")
    return Result(seconds, tokens, loss)
