"""`lightning-llm inspect`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from rich.console import Console

from lightning_llm.cli.config import DataConfig
from lightning_llm.cli.tables import show
from lightning_llm.cli.terminal import clean_json_output
from lightning_llm.console import say
from lightning_llm.core.datamodule.tables import Table
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.datamodule.tracing import Start, records_at, start_in_run
from lightning_llm.data.skipping import place_of
from lightning_llm.runtime.hardware import count_devices
from lightning_llm.runtime.loop import steps_within

_OPTIONS: dict[str, dict[str, Any]] = {
    "json": {"action": "store_true", "help": "Print the report as JSON."},
    "samples": {"type": int, "default": 3, "help": "How many sequences to show."},
    "step": {"type": int | None, "help": "List the records of this optimiser step instead."},
}


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    with clean_json_output(arguments):
        config = DataConfig(command, summary, arguments, **_OPTIONS)
        data, options = config.data(), config.config
        found = _overview(data, options) if options.step is None else _step(data, options)
    if options.json:
        print(json.dumps(found, indent=2))


def _overview(data: TaskDataModule, options: Namespace) -> dict[str, Any]:
    report, samples = data.report(), data.preview(options.samples)
    if not options.json:
        Console(force_jupyter=False).print(report, *(["", samples] if samples else []), sep="\n", crop=False)
    return report | {"samples": [[{"text": text, "trained": trained} for text, trained in each] for each in samples]}


def _step(data: TaskDataModule, options: Namespace) -> dict[str, Any]:
    """The run's checkpoints know its steps, whatever it ran on. Without one, the config says what they will be."""
    step, trainer = options.step, options.trainer
    pipeline, run = data.data_pipeline, Path(trainer.default_root_dir or ".").expanduser()
    start = start_in_run(pipeline, run, step) or _start_of_config(pipeline.position.chosen_step_size, trainer)
    records = records_at(pipeline, step, start)
    if not options.json:
        rows = [[place_of(each), each["source"], f"{each['tokens']:,}", str(each["micro_batch"])] for each in records]
        show(Table([f"records of step {step:,}", "source", data.unit, "micro-batch"], "llrr", rows))
        say(f"{len(records):,} records, in a step of {start.batches_per_step} micro-batch(es).")
    return {"step": step, "batches_per_step": start.batches_per_step, "records": records}


def _start_of_config(batches_per_step: int | None, trainer: Namespace) -> Start:
    world = count_devices(trainer.accelerator, trainer.devices) * trainer.num_nodes
    size = batches_per_step or world * trainer.accumulate_grad_batches
    return Start(size, steps_within(trainer.limit_train_batches, -(-size // world)))
