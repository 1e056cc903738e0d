"""`lightning-llm estimate`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_llm.cli.config import Config
from lightning_llm.cli.tables import show
from lightning_llm.cli.terminal import clean_json_output
from lightning_llm.core.datamodule.tables import Bar, Cell, Table
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.estimate.estimator import Change, Estimator, room_on
from lightning_llm.core.estimate.sharing import Sharing
from lightning_llm.core.estimate.workload import Length, Workload, workload_of
from lightning_llm.core.module.base import BaseModule
from lightning_llm.data.sizes import format_size
from lightning_llm.errors import UserError, require_positive, require_share
from lightning_llm.modeling.gpus import Gpu, gpu_named, peak_flops
from lightning_llm.runtime.hardware import count_devices, first_device, has_bfloat16
from lightning_llm.runtime.loop import steps_within

_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {"type": str, "help": "A name such as H100 or 4090, a size such as 12GB, or both. Default: this machine's."},
    "devices": {"type": int | None, "help": "How many of them, on all nodes. Default: the Trainer's."},
    "mfu": {"type": float, "default": 0.35, "help": "The share of the GPU's peak that the time assumes."},
    "json": {"action": "store_true", "help": "Print the estimate as JSON."},
}
_PRECISIONS = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true", "64": "64-true"}
# What Lightning takes if a run has no other end.
_DEFAULT_EPOCHS = 1000


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    with clean_json_output(arguments):
        config = Config(command, summary, arguments, **_OPTIONS)
        found, unit = _estimate(config)
    if config.config.json:
        print(json.dumps(found, indent=2))
    else:
        show(*_tables(found, unit))


def _estimate(config: Config) -> tuple[dict[str, Any], str]:
    options, trainer = config.config, config.config.trainer
    require_positive(devices=options.devices, mfu=options.mfu)
    require_share(mfu=options.mfu)
    gpu = gpu_named(options.gpu) if options.gpu else _own_gpu(trainer.accelerator)
    devices = options.devices or max(count_devices(trainer.accelerator, trainer.devices), 1) * trainer.num_nodes
    strategy = trainer.strategy if hasattr(trainer.strategy, "class_path") else {"class_path": trainer.strategy}
    sharing = Sharing.of(devices, strategy["class_path"], dict(strategy.get("init_args") or {}))
    precision = str(trainer.precision or ("bf16" if gpu and gpu.has_bfloat16 else "32"))
    precision = _PRECISIONS.get(precision, precision)

    data = config.section("data")
    if not isinstance(data, TaskDataModule) or not isinstance(module := config.section("model"), BaseModule):
        raise UserError("An estimate needs a module and a DataModule of lightning_llm, or subclasses of them.")
    data.introduce(ModelInfo.of(module))
    data.data_pipeline.levels_weights = module.max_tokens is not None
    step_size = data.data_pipeline.position.chosen_step_size or devices * trainer.accumulate_grad_batches
    accumulation = -(-step_size // devices)
    length = _length(trainer, accumulation, module.max_tokens)
    workload = _within(module.max_tokens, workload_of(data, step_size, accumulation, length))
    estimator = Estimator(partial(config.section, "model"), data, workload, step_size, precision, gpu)
    cost = estimator.cost(sharing)
    fits = estimator.fits(cost.memory) if gpu else None
    change = estimator.cheapest_change(sharing, cost) if fits is False else None
    flops = workload.tokens and workload.tokens * cost.traced.flops / workload.first["batch_info"].micro_batch.tokens
    rate = gpu and gpu.peak_flops and gpu.peak_flops * options.mfu * min(devices, step_size)
    return {
        "steps": workload.steps,
        "tokens": workload.tokens,
        "epochs": workload.steps and workload.steps / workload.steps_an_epoch,
        "all_data_read": workload.is_counted,
        "parameters": cost.traced.parameters,
        "trained_parameters": cost.traced.trained_parameters,
        "cache_bytes": workload.prepared_bytes,
        "least_cache_bytes": workload.least_cache_bytes,
        "checkpoint_bytes": cost.checkpoint_bytes,
        "gpu": gpu and gpu.name,
        "devices": devices,
        "precision": precision,
        "peak_memory_bytes": sum(cost.memory),
        "memory_bytes": cost.memory._asdict(),
        "usable_memory_bytes": gpu and room_on(gpu),
        "fits": fits,
        "flops": flops or None,
        "mfu": options.mfu,
        "seconds": flops / rate if flops and rate and fits else None,
        "change": change
        and {"arguments": _arguments(change, sharing, estimator), "peak_memory_bytes": sum(change.memory)},
    }, data.unit


def _own_gpu(accelerator: Any) -> Gpu | None:
    if (device := first_device(accelerator)).type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, found.total_memory, peak_flops(device), has_bfloat16(device))


def _length(trainer: Any, accumulation: int, max_tokens: int | None) -> Length:
    is_open = trainer.max_epochs is None and trainer.max_steps < 0 and trainer.max_time is None
    steps_an_epoch = steps_within(trainer.limit_train_batches, accumulation)
    if max_tokens and trainer.max_steps < 0 and trainer.max_epochs in (None, -1):
        # No run takes more steps than it has tokens.
        return Length(max_tokens, None, steps_an_epoch)
    return Length(trainer.max_steps, _DEFAULT_EPOCHS if is_open else trainer.max_epochs, steps_an_epoch)


def _within(max_tokens: int | None, workload: Workload) -> Workload:
    """The run as far as the step that reaches `max_tokens`, if the Trainer does not end it sooner."""
    if not (max_tokens and workload.steps and workload.tokens and workload.tokens > max_tokens):
        return workload
    steps = -(-max_tokens * workload.steps // workload.tokens)
    return replace(workload, steps=steps, tokens=steps * workload.tokens // workload.steps)


def _arguments(change: Change, before: Sharing, estimator: Estimator) -> list[str]:
    """For the command line. A step keeps its number of tokens."""
    arguments = [f"--model.{name}={str(value).lower()}" for name, value in change.settings.items()]
    if change.batch_tokens:
        step_size = estimator.step_size * round(estimator.data.batch_tokens / change.batch_tokens)
        arguments += [f"--data.batch_tokens={change.batch_tokens}", f"--data.batches_per_step={step_size}"]
    if change.sharing.kind != before.kind:
        arguments += [f"--config=configs/trainer/{change.sharing.kind.lower()}.yaml"]
    return arguments + [f"--devices={change.sharing.devices}"] * (change.sharing.devices != before.devices)


def _tables(found: Mapping[str, Any], unit: str) -> Iterator[Table]:
    about = "" if found["all_data_read"] else "about "
    counts = [(name, found[key]) for name, key in (("steps", "steps"), (unit, "tokens"))]
    rows: list[list[Cell]] = [[name, "no end" if count is None else f"{about}{count:,}"] for name, count in counts]
    rows += [["epochs", f"{about}{found['epochs']:,.2f}"]] if found["epochs"] else []
    rows += [["parameters", f"{found['parameters']:,}"], ["trainable parameters", f"{found['trained_parameters']:,}"]]
    sizes = {"cache for all the data": "cache_bytes", "smallest cache_limit allowed": "least_cache_bytes"}
    rows += [[name, format_size(found[key])] for name, key in (sizes | {"one checkpoint": "checkpoint_bytes"}).items()]
    yield Table(["the run", ""], "lr", rows)
    peak = found["peak_memory_bytes"]
    rows = [[name, format_size(size), Bar(size / peak) if size else ""] for name, size in found["memory_bytes"].items()]
    title = f"a device's memory at its peak, in {found['precision'].replace('32-true', 'float32')}"
    yield Table([title, "", ""], "lrl", [*rows, ["peak", format_size(peak), ""]], list(_verdict(found)))


def _verdict(found: Mapping[str, Any]) -> Iterator[str]:
    if found["fits"] is None:
        yield "This is on a CPU. To see whether it fits a GPU, name one with --gpu."
        return
    room = f"{found['gpu']} ({format_size(found['usable_memory_bytes'])} usable)"
    yield f"It fits {room}." if found["fits"] else f"It does not fit {room}."
    if found["seconds"] is not None:
        devices = f"{found['devices']:,} x {found['gpu']}"
        yield f"It takes about {_duration(found['seconds'])} on {devices}, at {found['mfu']:.0%} of the peak speed."
    if change := found["change"]:
        yield f"It would fit, in {format_size(change['peak_memory_bytes'])}, with: {' '.join(change['arguments'])}"
    elif not found["fits"]:
        yield "No other setting makes it fit. Lower max_length, or choose a smaller model or a larger GPU."


def _duration(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:,.1f} {unit}"
