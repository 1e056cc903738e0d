"""A few steps on Lightning and on transformers' `Trainer`, with one recipe. Each gives seconds and the last loss."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import Options, StepClock

LEARNING_RATE = 1e-3


def fit(module: Any, data: Any, options: Options, folder: Path, hooks: dict[str, Any], **limit: int) -> float:
    """Trains with these hooks of a `LambdaCallback`, and gives the last loss."""
    import lightning as L
    from lightning.pytorch.callbacks import LambdaCallback

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    device = {"accelerator": options.device, "devices": 1}
    callback = LambdaCallback(**hooks)
    trainer = L.Trainer(default_root_dir=folder, gradient_clip_val=1.0, callbacks=callback, **device, **quiet, **limit)
    trainer.fit(module, datamodule=data)
    return float(trainer.callback_metrics["train/loss"])


def time_ours(module: Callable[..., Any], data: Any, steps: int, options: Options, folder: Path) -> tuple[float, float]:
    clock = StepClock(options.device)
    hooks = {"on_before_optimizer_step": clock.tick}
    loss = fit(module(learning_rate=LEARNING_RATE), data, options, folder, hooks, max_steps=steps)
    return clock.seconds, loss


def time_trainer(
    model: Any, records: list[Any], collator: Any, shape: tuple[int, int], steps: int, options: Options, folder: Path
) -> tuple[float, float]:
    """`shape` is the batch size and the accumulation. The records are in memory, and it uses SDPA and fused AdamW."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    clock, callback = StepClock(options.device), TrainerCallback()
    callback.on_pre_optimizer_step = clock.tick
    arguments = TrainingArguments(
        str(folder),
        use_cpu=options.device == "cpu",
        max_steps=steps,
        per_device_train_batch_size=shape[0],
        gradient_accumulation_steps=shape[1],
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, collator, train_dataset=records, callbacks=[callback])
    trainer.train()
    return clock.seconds, trainer.state.log_history[steps - 1]["loss"]
