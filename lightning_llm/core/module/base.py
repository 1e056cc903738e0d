"""From a task's `compute_loss` to optimiser steps and logged metrics, whatever the model is."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from lightning_llm.compat.lightning import attached_trainer, is_spawned
from lightning_llm.core.module.history import History, ancestor_of
from lightning_llm.core.module.metrics import ByRecord, Sums, Totals, per_target, splits_by_record
from lightning_llm.core.module.optimizers import DEFAULT_LEARNING_RATE, OptimizerRecipe, place_counters
from lightning_llm.core.module.passes import Passes, sums_in_parts
from lightning_llm.core.module.records import Scored, lines_of, split_by_source, sums_by_source
from lightning_llm.core.module.schedules import Schedule, ScheduleName
from lightning_llm.core.module.skipping import Skips
from lightning_llm.core.module.splitting import halves, pieces_of, planned_counts
from lightning_llm.core.module.step import Stepper
from lightning_llm.core.module.trial import is_worth_trying, try_worst
from lightning_llm.core.options import refuse_unknown
from lightning_llm.data.sizes import parse_count
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.card import Facts
from lightning_llm.modeling.state import exact_frequencies
from lightning_llm.modeling.transfer import send_ahead
from lightning_llm.runtime.batch_info import info_of
from lightning_llm.runtime.budget import TokenBudget
from lightning_llm.runtime.callbacks.memory import KeepFreedMemory
from lightning_llm.runtime.checkpoint_state import (
    FORMAT_VERSION,
    STATE_KEY,
    harmless_settings,
    is_plain,
    require_same_settings,
)
from lightning_llm.runtime.distributed import of_all_ranks
from lightning_llm.runtime.hardware import advise_on_precision
from lightning_llm.runtime.out_of_memory import explaining
from lightning_llm.runtime.strategies import adopt
from lightning_llm.runtime.strategies.shard_files import as_one_file


class BaseModule(LightningModule):
    """Trains `self.model` with steps that do not depend on the hardware. `TaskModule` adds a transformers model.

    Args:
        learning_rate: The peak rate. Default: the task's own, or else 3e-4.
        weight_decay: Of matrices; norms and biases have none. Default: 0.
        optimizer: `adamw`, `adamw_8bit` or `muon`, or any torch optimiser as `class_path` and `init_args`. A name may
            stand as the `class_path` too. Default: `adamw`.
        max_tokens: End the run with the step that reaches this many tokens over all ranks, such as `10B`.
        schedule: How the rate falls. It runs over `max_tokens`, else `max_steps`, else the share of the data consumed.
        warmup_steps: Steps of linear warm-up. A number below 1 is a share of the run.
        min_lr_ratio: The floor of the schedule, as a share of `learning_rate`.
        decay_share: The share of the run, at its end, over which `wsd` decays.
    """

    def __init__(
        self,
        *,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        optimizer: dict[str, Any] | str | Callable[..., Optimizer] | None = None,
        max_tokens: int | float | str | None = None,
        schedule: ScheduleName = "constant",
        warmup_steps: float = 0,
        min_lr_ratio: float = 0.0,
        decay_share: float = 0.1,
        **unknown: Any,
    ) -> None:
        super().__init__()
        refuse_unknown(self, unknown)
        self._recipe = OptimizerRecipe(optimizer, learning_rate, weight_decay, self._default_learning_rate())
        self._schedule = Schedule(schedule, warmup_steps, min_lr_ratio, decay_share)
        self.token_budget = TokenBudget(None if max_tokens is None else parse_count("max_tokens", max_tokens))
        self._skips = Skips()
        self._history = History()
        self._stepper: Stepper | None = None
        self._passes: Passes | None = None
        self._evaluation: dict[str, Totals] = defaultdict(Totals)
        self._saved_optimizer: str | None = None
        self._optimizer_name: str | None = None

    @property
    def max_tokens(self) -> int | None:
        return self.token_budget.limit

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        """Sums over the targets of one micro-batch: `loss`, and any other metric. Each is logged as a mean.

        Add `targets`, their number, unless the batch comes from a `TaskDataModule`, which has counted them.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compute_loss.")

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        """What is logged, from the sums of a step or an evaluation over all ranks. By default, means over targets."""
        return per_target(totals, prefix)

    def split_batch(self, batch: Any) -> list[Any]:
        """When memory runs out: smaller batches whose sums add up to this one's, or none if there are no such."""
        return halves(batch)

    def sums_outside_batches(self, split: str, source: str) -> Mapping[str, float]:
        """What to add, once, to the sums of a source of `val` or `test`, such as for the records that it left out."""
        return {}

    def training_facts(self) -> Facts:
        """What the model card of an export says."""
        return {"module": type(self).__name__, "base_model": ancestor_of(self.base_model_name())} | self._history.facts

    def base_model_name(self) -> str | None:
        """The Hub name or the folder of the model that training starts from."""
        return None

    def remember_training(self, state: Mapping[str, Any]) -> None:
        """Take the `training_facts` in a checkpoint's state of this module."""
        self._history = History(state.get("card"))

    def built_model(self) -> Any:
        """`self.model`, or None before it has been built."""
        return dict(self.named_children()).get("model")

    def model_owners(self) -> list[Any]:
        """For a strategy that shards: whatever holds a `model` that runs on the device. The module comes first."""
        return [self]

    def forget_paths(self) -> None:
        """Drop whatever was built around the models at their first use, since others take their place."""

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, for the checkpoint of any strategy. `trust_remote_code` must be given again."""
        with as_one_file(checkpoint_path) as file:
            kwargs = harmless_settings(file, kwargs.get("weights_only")) | kwargs
            loaded: Self = super().load_from_checkpoint(file, *args, **kwargs)
        return loaded

    def configure_callbacks(self) -> list[Callback]:
        """The one hook that Lightning calls before the strategy sets up."""
        adopt(self.trainer)
        if self.trainer.state.fn == "fit":
            self.token_budget.begin_fit(self.trainer)
        # A DataModule's own hook wins over ours, and either is right.
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
        # Lightning would announce that a second one replaces the first.
        has_one = any(isinstance(each, KeepFreedMemory) for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if has_one else [KeepFreedMemory()]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with exact_frequencies(self), explaining(self, "for the model's weights"):
            return super().to(*args, **kwargs)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The copies run while the device still works on the batch before. Lightning moves whatever is left."""
        return super().transfer_batch_to_device(send_ahead(batch, device), device, dataloader_idx)

    def configure_optimizers(self) -> Optimizer:
        # Fused AdamW unscales float16 gradients inside its step, too late to clip them.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        optimizer = self._recipe.build(self, fused=not scaled)
        self._optimizer_name = type(optimizer).__name__
        if self._saved_optimizer is not None:
            require_same_settings({"optimizer": self._saved_optimizer}, {"optimizer": self._optimizer_name})
        self._group_settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return optimizer

    def on_train_start(self) -> None:
        # A checkpoint brings back the old settings with the optimiser's state, and the user's new ones must win.
        for group, settings in zip(self.trainer.optimizers[0].param_groups, self._group_settings, strict=True):
            group.update(settings)
        place_counters(self.trainer.optimizers[0])
        advise_on_precision(self.trainer)
        self._end_fit()
        self._history.begin(self, self.base_model_name(), self._recipe.learning_rate)
        self._stepper = Stepper(
            self.trainer, self._schedule, self._recipe.learning_rate, self._skips, self.token_budget
        )
        self._passes = Passes(self.trainer, self._stepper, self._run_compute_loss, self.split_batch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        info = info_of(batch)
        if self._stepper and self._passes and info and info.worst and is_worth_trying(self.trainer):
            state_bytes = self._recipe.state_bytes(self, self.device)
            try_worst(self.trainer, info.worst(), self._passes.try_out, state_bytes)
            self._stepper.restart_clock()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        assert self._passes is not None
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            # Lightning drops the last step's gradients only after this forward pass, at the peak of memory.
            self.zero_grad()
        return self._passes.forward(batch)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        plain = partial(super().backward, loss, *args, **kwargs)
        return self._passes.backward(loss, plain) if self._passes else plain()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with explaining(self, "in the optimiser's step"):
            super().optimizer_step(*args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert self._stepper is not None
        self._history.note_step(self.trainer.global_step + 1, self._stepper.planned)
        self._log(self._stepper.finish(optimizer, self._metrics_of_step))

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        assert self._stepper is not None
        self._stepper.clip(gradient_clip_val, gradient_clip_algorithm)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        info = info_of(batch)
        for sums in sums_in_parts(self, batch, self._run_compute_loss, self.split_batch):
            self._evaluation[info.source if info else str(dataloader_idx)].add(sums)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Scores the records of a `TaskDataModule`. `trainer.predict` then gives a dict for each, on every rank."""
        if (info := info_of(batch)) is None:
            return super().predict_step(batch, batch_idx, dataloader_idx)
        return Scored(self._run_compute_loss(batch), info)

    def on_predict_epoch_end(self) -> None:
        predictions: list[Any] = self.trainer.predict_loop.predictions
        if predictions and all(isinstance(each, Scored) for each in predictions):
            of_ranks = of_all_ranks(predictions, self.trainer.world_size)
            predictions[:] = lines_of(each for own in of_ranks for each in own)

    def on_validation_epoch_start(self) -> None:
        self._evaluation.clear()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_validation_end(self) -> None:
        if self._stepper:
            self._stepper.restart_clock()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        settings, trainer = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}), attached_trainer(self)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {k: v for k, v in settings.items() if is_plain(v)}
        checkpoint[STATE_KEY] = {
            "version": FORMAT_VERSION,
            "optimizer": self._optimizer_name,
            "skipped_steps": self._skips.count,
            "split_batches": self._skips.splits,
            "tokens": self.token_budget.trained,
            "precision": trainer and trainer.precision,
            "card": self.training_facts(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.remember_training(checkpoint[STATE_KEY])
        self._saved_optimizer = checkpoint[STATE_KEY]["optimizer"]
        self._skips.count = checkpoint[STATE_KEY]["skipped_steps"]
        self._skips.splits = checkpoint[STATE_KEY].get("split_batches", 0)
        self.token_budget.trained = checkpoint[STATE_KEY].get("tokens")
        if (trainer := attached_trainer(self)) and trainer.state.fn == "fit" and "global_step" in checkpoint:
            self.token_budget.end_if_spent(trainer, checkpoint["global_step"])

    def teardown(self, stage: str) -> None:
        self._end_fit()
        self.token_budget.release(self.trainer)
        if stage == "fit" and is_spawned(self.trainer):
            self.register_state_dict_post_hook(_add_module_state)  # type: ignore[no-untyped-call]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """After `ddp_spawn` the caller's module may have no model yet, and Lightning would drop the trained weights."""
        if STATE_KEY not in state_dict:
            return super().load_state_dict(state_dict, strict, assign)
        weights = {name: value for name, value in state_dict.items() if name != STATE_KEY}
        # A model that was given as an object is replaced below, but its owner expects it to be trained too.
        if _shapes(weights) == _shapes(self.state_dict()):
            super().load_state_dict(weights)
        checkpoint = {"state_dict": weights, STATE_KEY: state_dict[STATE_KEY]}
        self.on_load_checkpoint(checkpoint)
        return super().load_state_dict(checkpoint["state_dict"], strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stepper": None, "_passes": None}

    def _default_learning_rate(self) -> float:
        return DEFAULT_LEARNING_RATE

    def _run_compute_loss(self, batch: Any) -> Sums:
        """`compute_loss`, with the plan's counts. A filler, which only keeps its rank in step, adds zero."""
        given, info = self.compute_loss(batch), info_of(batch)
        sums = dict(given)
        if info is None:
            if "targets" not in sums:
                raise UserError("With your own DataLoader, compute_loss must also return the number of targets.")
            return sums
        sums = planned_counts(batch, info) | sums
        sums = {name: value * 0 for name, value in sums.items()} if info.micro_batch.is_filler else sums
        if not isinstance(given, ByRecord) or not splits_by_record(self):
            return sums
        return ByRecord(sums | sums_by_source(given, info, pieces_of(batch, info)), given.of_records)

    def _metrics_of_step(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        totals, by_source = split_by_source(totals)
        return self.compute_metrics(totals, prefix) | by_source

    def _end_fit(self) -> None:
        """Under ZeRO and FSDP the stepper's gradient would keep the sharded copy on the device."""
        for part in (self._stepper, self._passes):
            if part is not None:
                part.close()
        self._stepper = self._passes = None

    def _log_evaluation(self, split: str) -> None:
        for source, totals in self._evaluation.items():
            outside = self.sums_outside_batches(split, source)
            totals.add(outside if self.trainer.is_global_zero else dict.fromkeys(outside, 0))
        by_source = {source: totals.over_ranks(self.trainer) for source, totals in self._evaluation.items()}
        if by_source:
            whole = {name: sum(own[name] for own in by_source.values()) for name in next(iter(by_source.values()))}
            self._log(self.compute_metrics(whole, split))
        if len(by_source) > 1:
            for source, own in by_source.items():
                self._log(self.compute_metrics(own, f"{split}/{source}"))

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._history.note_metrics(metrics)
        for name, value in metrics.items():
            # The values are the same on every rank. Taking their maximum says so to Lightning, and changes nothing.
            synced = isinstance(self.trainer.strategy, ParallelStrategy) and not self.trainer.training
            shown = name in ("train/loss", "val/loss")
            # Lightning would put a plain number on the device, and each of its readers would wait for it.
            logged = float(value) if synced else torch.tensor(float(value))
            self.log(name, logged, prog_bar=shown, batch_size=1, sync_dist=synced, reduce_fx="max")


def _add_module_state(module: LightningModule, state_dict: dict[str, Any], *_: object) -> None:
    checkpoint: dict[str, Any] = {"state_dict": state_dict}
    module.on_save_checkpoint(checkpoint)
    state_dict[STATE_KEY] = checkpoint[STATE_KEY]


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
