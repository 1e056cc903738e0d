"""What the SFT and DPO benchmarks share. Each side trains twice from the same weights.

First it takes two steps on the same few records. The second loss follows from the first step's gradient, and all
sides must agree on it. Then, warmed up, it is timed over one epoch of the records, in about as many steps as the rest.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks._training import fit
from benchmarks.harness import Options, Result, Side, StepClock, compare
from benchmarks.pretraining import new_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 1024
LEARNING_RATE = 1e-5
RECORDS_A_STEP = 8
CHECKED = 2

Records = list[dict[str, Any]]
Train = Callable[[Records, int, Path], tuple[float, float]]
"""From records, epochs and a folder to the seconds of training and its last loss."""


def spread(path: Path, count: int) -> Records:
    """Records from all over the file."""
    records = json.loads(path.read_bytes())
    return [records[number * len(records) // count] for number in range(count)]


def run(title: str, sides: Mapping[str, Side], options: Options, unit: str) -> None:
    results = compare(title, sides, options, unit)
    losses = {name: turns[0].check for name, turns in results.items()}
    assert max(losses.values()) - min(losses.values()) < 1e-3, f"the losses after one step differ: {losses}"
    print(f"The loss after one step, on every side: {min(losses.values()):.5f} to {max(losses.values()):.5f}")


def measure(train: Train, records: Records, work: float, folder: Path) -> Result:
    import gc

    _, loss = train(records[:CHECKED], 2, folder / "check")
    gc.collect()
    seconds, _ = train(records, 1, folder / "timed")
    return Result(seconds, work, loss)


def train_ours(task: str, options: Options, records: Records, epochs: int, folder: Path) -> tuple[float, float]:
    import lightning_llm

    folder.mkdir()
    (path := folder / "records.json").write_text(json.dumps(records))
    settings = {"tokenizer": TOKENIZER, "max_length": MAX_LENGTH, "batch_tokens": MAX_LENGTH, "shuffle": False}
    new_data = getattr(lightning_llm, f"{task}DataModule")
    batches = sum(1 for _ in new_data(path, **settings).train_dataloader())
    data = new_data(path, **settings, batches_per_step=round(batches / math.ceil(len(records) / RECORDS_A_STEP)))
    clock = StepClock(options.device)
    module = getattr(lightning_llm, f"{task}Module")(new_model(), learning_rate=LEARNING_RATE)
    hooks = {"on_train_start": clock.tick, "on_train_end": clock.tick}
    loss = fit(module, data, options, folder, hooks, max_epochs=epochs)
    return clock.seconds, loss


def peer_arguments(options: Options, epochs: int, folder: Path, batch_size: int | None) -> dict[str, Any]:
    """Float32 and fused AdamW, as ours. Without a batch size, the peer's own size and gradient checkpointing."""
    tuned = {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": RECORDS_A_STEP // (batch_size or RECORDS_A_STEP),
        "gradient_checkpointing": False,
    }
    return (tuned if batch_size else {}) | {
        "output_dir": str(folder),
        "use_cpu": options.device == "cpu",
        "bf16": False,
        "num_train_epochs": epochs,
        "train_sampling_strategy": "sequential",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train_peer(trainer: Any, options: Options) -> tuple[float, float]:
    from transformers import TrainerCallback

    clock, callback = StepClock(options.device), TrainerCallback()
    callback.on_train_begin = callback.on_train_end = clock.tick
    trainer.add_callback(callback)
    trainer.train()
    return clock.seconds, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]


def peer_batch_sizes(options: Options) -> tuple[int, ...]:
    """On a CPU, padding costs more than a larger batch saves."""
    return (1,) if options.device == "cpu" else (1, 2, 4, 8)
