"""Training on Lightning and on transformers' `Trainer` with one recipe: float32 weights, fused AdamW, clipping at 1."""

from pathlib import Path
from typing import Any

from benchmarks._harness import Options, StepClock

LEARNING_RATE = 1e-4


def fit(module: Any, data: Any, options: Options, folder: Path, hooks: dict[str, Any], **limit: int) -> Any:
    """Trains with these hooks of a `LambdaCallback`, and gives the last metrics."""
    trainer = new_trainer(options, folder, hooks, **limit)
    trainer.fit(module, datamodule=data)
    return {name.removeprefix("train/"): float(value) for name, value in trainer.callback_metrics.items()}


def new_trainer(options: Options, folder: Path, hooks: dict[str, Any], **limit: int) -> Any:
    import lightning as L
    from lightning.pytorch.callbacks import LambdaCallback

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    device = {"accelerator": options.device, "devices": 1, "precision": "bf16-mixed" if options.bf16 else "32-true"}
    callback = LambdaCallback(**hooks)
    return L.Trainer(default_root_dir=folder, gradient_clip_val=1.0, callbacks=callback, **device, **quiet, **limit)


def peer_arguments(options: Options, folder: Path, batch_size: int, records_a_step: int) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": records_a_step // batch_size,
        "gradient_checkpointing": options.checkpointing,
        "output_dir": str(folder),
        "use_cpu": options.device == "cpu",
        "bf16": options.bf16,
        "train_sampling_strategy": "sequential",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def fit_peer(trainer: Any, hooks: dict[str, Any]) -> Any:
    """Trains with these hooks of a `TrainerCallback`, and gives the last metrics."""
    from transformers import TrainerCallback

    vars(callback := TrainerCallback()).update(hooks)
    trainer.add_callback(callback)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry][-1]


def time_steps(module: Any, data: Any, steps: int, options: Options, folder: Path) -> tuple[float, Any]:
    """The seconds of all steps but the first, which pays for warming up, and the last metrics."""

    def after_batch(trainer: Any, *_: Any) -> None:
        if trainer.global_step > clock.ticks:
            clock.tick()

    clock = StepClock(options.device)
    metrics = fit(module, data, options, folder, {"on_train_batch_end": after_batch}, max_steps=steps)
    return clock.seconds, metrics


def time_peer_steps(trainer: Any, options: Options) -> tuple[float, Any]:
    clock = StepClock(options.device)
    metrics = fit_peer(trainer, {"on_optimizer_step": clock.tick})
    return clock.seconds, metrics
