"""Progress in optimiser steps."""

import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_llm.compat.lightning import just_stepped
from lightning_llm.console import Meter, say
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import step_of

# An evaluation that is over sooner gets no bar of its own, which would only flicker.
_BRIEF_SECONDS = 2.0


class StepProgressBar(ProgressBar):
    """Shows steps, loss, tokens a second and time left: as a bar in a terminal or a notebook, else as lines."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._meter: Meter | None = None
        self._evaluation: Meter | None = None
        self._evaluation_began = 0.0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        say(sep.join(map(str, args)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._enabled or not just_stepped(trainer):
            return
        step = trainer.global_step
        total = loop.last_step(trainer, step_of(batch), step)
        total = total and max(total, step)
        done = step / total if total else None
        status = [f"step {step:,}/{total:,.0f}" if total else f"step {step:,}"]
        if (loss := trainer.callback_metrics.get("train/loss")) is not None:
            status.append(f"loss {_figure(float(loss))}")
        if (speed := trainer.callback_metrics.get("train/tokens_per_second")) is not None:
            unit = getattr(trainer.datamodule, "unit", "tokens")  # type: ignore[attr-defined]
            status.append(f"{float(speed):,.0f} {unit}/s")
        is_first = self._meter is None
        # The first step pays for warming up, so the time left is judged from its end.
        self._meter = self._meter or Meter("Training", stays=True)
        self._meter.update(done, "  ".join(status), announce=is_first or loop.ends_training(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation_began = time.monotonic()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int, **__: int
    ) -> None:
        if self._enabled and time.monotonic() - self._evaluation_began > _BRIEF_SECONDS:
            self._evaluation = self._evaluation or Meter(
                "Testing" if trainer.testing else "Scoring" if trainer.predicting else "Validating"
            )
            self._evaluation.update(None, f"batch {batch_idx + 1:,}")

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end
    on_predict_start, on_predict_batch_end = on_validation_start, on_validation_batch_end

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_evaluation()

    on_predict_end = on_test_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_evaluation()
        if self._enabled and self._meter is not None:
            metrics = sorted(trainer.callback_metrics.items(), key=lambda item: item[0] != "val/loss")
            results = (f"{name} {_figure(float(value))}" for name, value in metrics if name.startswith("val"))
            say(f"Validation  step {trainer.global_step:,}  {'  '.join(results)}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_evaluation()
        if self._meter is not None:
            self._meter.close()
            self._meter = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _close_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None


def _figure(value: float) -> str:
    return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
