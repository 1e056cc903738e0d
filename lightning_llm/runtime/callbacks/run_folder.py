"""The run folder, and the automatic resume that comes with it."""

import json
import shlex
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_llm.compat import lightning as compat
from lightning_llm.console import say
from lightning_llm.data.atomic import recover
from lightning_llm.data.stats import StatsBySource, as_report, total
from lightning_llm.errors import UserError, require_positive
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import info_of, step_of
from lightning_llm.runtime.callbacks.exports import Exports, content_of
from lightning_llm.runtime.callbacks.journal import MetricsFile, SamplesFile, read_metrics, write_json
from lightning_llm.runtime.callbacks.lock import RunLock
from lightning_llm.runtime.callbacks.monitor import Monitor, MonitorMode, Score, beats
from lightning_llm.runtime.callbacks.signals import SignalWatch, leave_saved
from lightning_llm.runtime.callbacks.spikes import SpikeWatch
from lightning_llm.runtime.checkpoints import Checkpoints
from lightning_llm.runtime.distributed import largest_of_all_ranks, of_all_ranks, on_first_rank
from lightning_llm.runtime.launch import require_matching_processes, require_shared_folder

_STATE_KEY = "lightning_llm_run"
"""The key in a checkpoint of the `best` score so far, and of the metrics of a step that is `unvalidated`."""


class RunFolder(Checkpoint):
    """Keeps a run in `trainer.default_root_dir`, and resumes it from there unless a `ckpt_path` is given.

    It saves and validates between optimiser steps only, and does both once more when training ends. On SIGUSR1
    or SIGTERM it saves after the step under way and exits, and on SIGUSR1 it requeues a SLURM job. A second
    job on the same folder stops at its start.

    Args:
        save_every: Optimiser steps between checkpoints.
        validate_every: Optimiser steps between validations. Default: the Trainer's own rule, at each epoch's end.
        keep_checkpoints: How many of the latest checkpoints to keep. `None`, or `null` in a config, keeps all.
        monitor: The metric of validation that `best/` follows.
        monitor_mode: Whether its `min` or its `max` is best. Default: `min` for a loss or an error rate, else `max`.
    """

    def __init__(
        self,
        *,
        save_every: int = 500,
        validate_every: int | None = None,
        keep_checkpoints: int | None = 2,
        monitor: str = "val/loss",
        monitor_mode: MonitorMode | None = None,
    ) -> None:
        self._monitor = Monitor.of(monitor, monitor_mode)
        require_positive(save_every=save_every, validate_every=validate_every, keep_checkpoints=keep_checkpoints)
        self._save_every = save_every
        self._validate_every = validate_every
        self._keep_checkpoints = keep_checkpoints
        self._watch: SignalWatch | None = None
        self._lock: RunLock | None = None
        self._best: Score = {}
        self._unvalidated: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if "://" in str(trainer.default_root_dir):
            raise UserError(f"trainer.default_root_dir is {trainer.default_root_dir}, but it must be a local folder.")
        require_matching_processes(trainer)
        self._folder = Path(trainer.default_root_dir)
        self._checkpoints = Checkpoints(self._folder)
        self._exports = Exports(trainer, self._folder, self._require_lock)
        self._row: dict[str, float] = {}
        self._best, self._unvalidated = {}, {}
        self._loaded: dict[str, Any] = {}
        self._validation_stats: StatsBySource = {}
        self._validation_content: int | None = None
        self._own_content = 0
        self._trained = False
        self._active = stage == "fit" and not trainer.fast_dev_run  # type: ignore[attr-defined]
        if self._active:
            self._watch = SignalWatch()
            compat.keep_signal_handlers(trainer)
            self._lock = on_first_rank(trainer, lambda: RunLock(self._folder))
            require_shared_folder(trainer, self._folder)
            on_first_rank(trainer, self._recover_data_state)
        if self._active and self._validate_every is not None:
            compat.validate_by_steps(trainer)
        # A Trainer that has trained holds newer weights than any checkpoint, and its caller means those.
        if trainer.global_step == 0 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            latest = self._checkpoints.latest()
            if trainer.strategy.broadcast(str(latest)) != str(latest):
                raise UserError(f"Ranks see different checkpoints in {self._folder}. It must be on a shared disk.")
            if self._active and latest is None:
                self._exports.require_room()
            compat.resume_by_default(trainer, latest)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_STATE_KEY] = {"best": self._best, "unvalidated": self._unvalidated}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_STATE_KEY, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is None:
            return
        self._watch.defer()
        self._trained = True
        step = self._first_step = self._saved_step = trainer.global_step
        if step:
            say(f"Resuming {self._folder} after step {step:,}.")
        self._require_lock()
        self._take_over(trainer)
        self._row = self._loaded.pop("unvalidated", {}) if _has_validation(trainer) else {}
        logged = step - bool(self._row)
        if trainer.is_global_zero:
            self._checkpoints.set_aside_after(step)
            self._metrics = MetricsFile(self._folder / "metrics.csv", logged)
            self._samples = SamplesFile(self._folder / "samples.jsonl", logged)
            rows = read_metrics(self._folder / "metrics.csv")
            self._spikes = SpikeWatch(float(row["train/loss"]) for row in rows if row.get("train/loss"))
        report = self._folder / "data_report.json"
        self._report = dict(json.loads(report.read_bytes())) if step and report.is_file() else {}
        if self._row:
            self._is_last = False
            compat.validate_now(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._active:
            return
        if not compat.just_stepped(trainer):
            compat.decide_validation(trainer, False if self._validate_every else None)
            return
        self._require_lock()
        self._row = {"step": trainer.global_step, "epoch": trainer.current_epoch} | _metrics(trainer, validation=False)
        if (step := step_of(batch)) is not None and step.before.start.epoch == 0:
            self._update_report(trainer, {**as_report(step.stats), "whole_epoch": step.all_counted})
        if trainer.is_global_zero and step is not None and "train/loss" in self._row:
            self._report_spike(trainer.global_step, self._row["train/loss"])
        self._update_report(trainer, {"skipped_steps": int(self._row.get("train/skipped_steps", 0))})
        self._is_last = loop.ends_training(trainer) or trainer.should_stop
        due = None if self._validate_every is None else trainer.global_step % self._validate_every == 0
        # The checkpoint waits for the validation, or a kill between the two would lose its result.
        validates = compat.decide_validation(trainer, self._is_last or due)
        self._leave_if_told(trainer, validates)
        if not validates:
            if not _has_validation(trainer) and (due or self._is_save_due(trainer)):
                self._write_samples(trainer, pl_module)
            self._end_step(trainer)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: int, **__: int
    ) -> None:
        if (info := info_of(batch)) is not None:
            self._validation_stats, self._validation_content = info.stats, info.content
            # Only our own loaders give all ranks equally many batches.
            if self._row:
                self._leave_if_told(trainer, validates=True)
        elif self._trained and self._validation_content is None:
            self._own_content += content_of(batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._trained:
            return
        self._require_lock()
        between_steps = bool(self._row) and trainer.global_step > self._first_step
        self._row |= {"step": trainer.global_step} | _metrics(trainer, validation=True)
        if self._validation_stats:
            self._update_report(trainer, {"val": as_report(self._validation_stats)})
        logged = list(self._row)
        if is_best := beats(score := self._score(trainer), self._best):
            self._best = score
        self._write_samples(trainer, pl_module)
        self._end_step(trainer, may_save=between_steps)
        # After the checkpoint, from which it can be made again.
        if is_best:
            self._exports.write_best(self._best)
        self._monitor.require_among(logged)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active:
            if self._saved_step != trainer.global_step:
                self._save(trainer)
            self._exports.write_final(self._best)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._active or trainer.global_step == 0:
            return
        if self._trained and trainer.global_step > self._first_step:
            say(f"Finished after step {trainer.global_step:,}. The run is in {self._folder}.")
        else:
            self._take_over(trainer)
            self._exports.write_final(self._best)
            by_tokens = getattr(pl_module, "max_tokens", None)
            ends = f"{'model.max_tokens, ' if by_tokens else ''}trainer.max_steps or trainer.max_epochs"
            say(f"{self._folder} has already finished, after step {trainer.global_step:,}. Raise {ends} to train on.")
        self._trained = False

    def _report_spike(self, step: int, loss: float) -> None:
        if (usual := self._spikes.usual_below(loss)) is not None:
            command = f"lightning-llm inspect --config {shlex.quote(str(config := self._folder / 'config.yaml'))}"
            way = f"{command} --step {step}" if config.is_file() else f"datamodule.records_at({step})"
            say(f"The loss of step {step:,} is {loss:.3g}, after about {usual:.3g}. To see its records: {way}")

    def _leave_if_told(self, trainer: Trainer, validates: bool) -> None:
        """Save and exit after a signal. A due validation may outlast the notice, so the next start makes up for it."""
        if self._watch is None or not (number := largest_of_all_ranks(self._watch.received, trainer)):
            return
        self._watch.agree_on(number)
        if not self._is_last:
            self._unvalidated = self._row if validates else {}
            self._end_step(trainer, may_save=False)
            self._save(trainer)
            leave_saved(number, trainer)

    def _is_save_due(self, trainer: Trainer) -> bool:
        return self._is_last or trainer.global_step % self._save_every == 0

    def _end_step(self, trainer: Trainer, may_save: bool = True) -> None:
        if trainer.is_global_zero:
            self._metrics.append(self._row)
        self._row = {}
        if may_save and self._is_save_due(trainer):
            self._save(trainer)

    def _write_samples(self, trainer: Trainer, pl_module: LightningModule) -> None:
        samples = pl_module.samples() if hasattr(pl_module, "samples") else []  # type: ignore[operator]
        if trainer.is_global_zero:
            self._samples.append(trainer.global_step, samples)
            for sample in samples[:1]:
                say(f"Sample: {_described(sample)}")

    def _update_report(self, trainer: Trainer, news: dict[str, Any]) -> None:
        if trainer.is_global_zero and not news.items() <= self._report.items():
            self._report |= news
            write_json(self._folder / "data_report.json", self._report)

    def _take_over(self, trainer: Trainer) -> None:
        """Clear up after the last start, which may have been killed between a checkpoint and its export."""
        on_first_rank(trainer, self._recover)
        self._best = self._exports.best_score() if trainer.global_step else {}
        saved = self._loaded.get("best")
        if saved and self._best.get("step", 0) < saved["step"] == trainer.global_step and beats(saved, self._best):
            self._best = saved
            self._exports.write_best(saved)

    def _recover(self) -> None:
        recover(self._folder)
        recover(self._checkpoints.folder)

    def _recover_data_state(self) -> None:
        """Every rank writes there once it reads data, so this must come before any does."""
        for folder in self._folder.glob("data_state/*/"):
            recover(folder)

    def _save(self, trainer: Trainer) -> None:
        self._require_lock()
        self._checkpoints.save(trainer, self._keep_checkpoints)
        self._saved_step = trainer.global_step

    def _require_lock(self) -> None:
        if self._lock is not None:
            self._lock.require_held()

    def _score(self, trainer: Trainer) -> Score:
        """This validation's score. Only a start's first one hashes a user's own loader, which may draw new masks."""
        if self._validation_content is None:
            self._validation_content = sum(of_all_ranks(self._own_content, trainer.world_size))
        return {
            "step": trainer.global_step,
            **self._monitor.score(self._row),
            "val_tokens": total(self._validation_stats).tokens,
            "val_content": f"{self._validation_content % 2**64:016x}",
        }


def _described(sample: dict[str, Any]) -> str:
    """An input and its output need no names."""
    parts = {name: json.dumps(part, ensure_ascii=False) for name, part in sample.items()}
    return (
        " -> ".join(parts.values()) if len(parts) <= 2 else "  ".join(f"{name} {part}" for name, part in parts.items())
    )


def _has_validation(trainer: Trainer) -> bool:
    return trainer.enable_validation and sum(trainer.num_val_batches) > 0


def _metrics(trainer: Trainer, *, validation: bool) -> dict[str, float]:
    """A source that has no record in a step logs NaN, so that its last value does not stand. Its cell stays empty."""
    metrics = {k: float(value) for k, value in trainer.callback_metrics.items() if k.startswith("val") == validation}
    return {name: value for name, value in metrics.items() if value == value or name.count("/") != 2 or validation}
