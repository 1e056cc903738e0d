"""The optimiser step: its gradient's scale, its learning rate, clipping, and the metrics of training and evaluation."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from lightning import Callback, LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_llm.compat.lightning import is_spawned
from lightning_llm.core.module.metrics import Sums, per_target, summed_over_ranks
from lightning_llm.core.module.optimizers import OptimizerRecipe, place_counters
from lightning_llm.core.module.schedules import Schedule, ScheduleName
from lightning_llm.core.module.skipping import Skips
from lightning_llm.errors import UserError
from lightning_llm.modeling.packed.flops import counting, peak_flops
from lightning_llm.modeling.state import exact_frequencies
from lightning_llm.modeling.transfer import send_ahead
from lightning_llm.runtime import loop
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.callbacks.heap import KeepFreedMemory
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain, require_same_settings
from lightning_llm.runtime.hardware import advise_on_precision, peak_memory
from lightning_llm.runtime.strategies import adopt, gradient_of
from lightning_llm.runtime.strategies.reading import as_one_file
from lightning_llm.runtime.trust import harmless_settings
from lightning_llm.runtime.unused import UnusedWeights

# Stands in for a step's number of targets until it is known. A likely size keeps float16 gradients in range.
_GUESSED_TARGETS = 4096
# Read with a step's sums, under names that no task would give one of its own.
_NORM, _FLOPS = " gradient norm", " flops"


class SteppingModule(LightningModule):
    """A step's gradient is that of its summed loss over all ranks, divided by its number of targets.

    Args:
        learning_rate: The peak rate. Default: 3e-4.
        weight_decay: Of matrices; norms and biases have none. Default: 0.
        optimizer: A torch optimiser, as `class_path` and `init_args`. Default: fused AdamW.
        schedule: How the rate falls. It runs over `max_steps` if set, else over the share of the data consumed.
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
        schedule: ScheduleName = "constant",
        warmup_steps: float = 0,
        min_lr_ratio: float = 0.0,
        decay_share: float = 0.1,
    ) -> None:
        super().__init__()
        self._recipe = OptimizerRecipe(optimizer, learning_rate, weight_decay)
        self._schedule = Schedule(schedule, warmup_steps, min_lr_ratio, decay_share)
        self._step_sums = Sums()
        self._step_slots: list[BatchInfo] = []
        self._evaluation_sums: dict[str, Sums] = defaultdict(Sums)
        self._skips = Skips()
        self._unused: UnusedWeights | None = None
        self._saved_optimizer: str | None = None
        self._optimizer_name: str | None = None

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        raise NotImplementedError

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
        # A DataModule's own hook wins over ours, and either is right.
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
        # Lightning would announce that a second one replaces the first.
        has_one = any(isinstance(each, KeepFreedMemory) for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if has_one else [KeepFreedMemory()]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with exact_frequencies(self):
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
        if self._schedule.needs_length and self.trainer.max_steps < 0 and self.trainer.max_epochs == -1:
            raise _no_length(self._schedule)
        # A checkpoint brings back the old settings with the optimiser's state, and the user's new ones must win.
        for group, settings in zip(self.trainer.optimizers[0].param_groups, self._group_settings, strict=True):
            group.update(settings)
        place_counters(self.trainer.optimizers[0])
        advise_on_precision(self.trainer)
        self._stop_watching_weights()
        if isinstance(self.trainer.strategy.model, DistributedDataParallel):
            self._unused = UnusedWeights(self)
        self._step_sums, self._step_slots = Sums(), []
        self._step_began = time.perf_counter()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            # Lightning drops the last step's gradients only after this forward pass, at the peak of memory.
            self.zero_grad()
        with counting() as count:
            sums, slot = self._sums_of(batch), info_of(batch)
        self._step_sums.add(sums | {_FLOPS: 0 if slot and slot.micro_batch.is_filler else count.flops})
        self._step_slots += [slot] if slot else []
        self._skips.note(slot, sums["loss"])
        # Lightning divides the loss by the accumulation, and DDP averages over ranks, so both are undone.
        undo = self.trainer.world_size * self.trainer.accumulate_grad_batches
        loss = torch.as_tensor(sums["loss"]) * (undo / self._assumed_targets())
        return self._unused.reaching_all(loss) if self._unused else loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._gradient = gradient_of(self.trainer)
        totals, memory = self._read_step()
        flops, seconds = totals.pop(_FLOPS), time.perf_counter() - self._step_began
        self._step_began += seconds
        correction = self._assumed_targets() / max(totals["targets"], 1)
        self._gradient_norm = totals.pop(_NORM) * correction
        if correction != 1:
            self._gradient.scale(correction)
        metrics = self._metrics(totals, "train") | {
            "train/learning_rate": self._set_learning_rate(optimizer),
            "train/grad_norm": self._gradient_norm,
            "train/tokens_per_second": totals.get("tokens", 0) / seconds,
        }
        if flops and (peak := peak_flops(self.trainer.strategy.root_device)):
            metrics["train/mfu"] = flops / (seconds * peak * self.trainer.world_size)
        if memory:
            metrics["train/peak_memory_gb"] = memory / 1e9
        if self._skips.decide(self.trainer, math.isfinite(metrics["train/loss"] + self._gradient_norm)):
            self._gradient.drop()
        self._step_sums, self._step_slots = Sums(), []
        self._log(metrics | ({"train/skipped_steps": self._skips.count} if self._skips.count else {}))

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own would compute the norm a second time, and refuses a fused optimiser in mixed precision."""
        if not gradient_clip_val or self._skips.in_a_row:
            return
        if gradient_clip_algorithm == "value":
            self._gradient.clamp(gradient_clip_val)
        elif (factor := gradient_clip_val / (self._gradient_norm + 1e-6)) < 1:
            self._gradient.scale(factor)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        slot = info_of(batch)
        self._evaluation_sums[slot.source if slot else str(dataloader_idx)].add(self._sums_of(batch))

    test_step = validation_step

    def on_validation_epoch_start(self) -> None:
        self._evaluation_sums.clear()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_validation_end(self) -> None:
        self._step_began = time.perf_counter()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        settings = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {k: v for k, v in settings.items() if is_plain(v)}
        checkpoint[STATE_KEY] |= {"optimizer": self._optimizer_name, "skipped_steps": self._skips.count}
        checkpoint[STATE_KEY]["precision"] = self._trainer and self.trainer.precision

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._saved_optimizer = checkpoint[STATE_KEY]["optimizer"]
        self._skips.count = checkpoint[STATE_KEY]["skipped_steps"]

    def teardown(self, stage: str) -> None:
        # Under ZeRO and FSDP it would keep the sharded copy on the device.
        vars(self).pop("_gradient", None)
        self._stop_watching_weights()
        if stage == "fit" and is_spawned(self.trainer):
            self.register_state_dict_post_hook(_add_own_section)  # type: ignore[no-untyped-call]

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

    def _is_built(self) -> bool:
        return "model" in self._modules

    def _model_owners(self) -> list[Any]:
        """Whatever holds, as its `model`, a model that runs on the device. The one that trains comes first.

        Each has a `_forget_paths`.
        """
        return [self]

    def _forget_paths(self) -> None:
        """Drop whatever was built around `model` at its first use, since another model takes its place."""

    def _sums_of(self, batch: Any) -> dict[str, Tensor | float]:
        sums, slot = dict(self.compute_loss(batch)), info_of(batch)
        if slot is None:
            if "targets" not in sums:
                raise UserError("With your own DataLoader, compute_loss must also return the number of targets.")
            return sums
        sums = {"targets": slot.micro_batch.targets, "tokens": slot.micro_batch.tokens} | sums
        return {name: value * 0 for name, value in sums.items()} if slot.micro_batch.is_filler else sums

    def _read_step(self) -> tuple[dict[str, float], float]:
        """All that the host needs of a step, in one read: its sums over the ranks, and the peak memory of any."""
        trainer, norm = self.trainer, self._gradient.norm()
        memories = [0.0] * trainer.world_size
        memories[trainer.global_rank] = peak_memory(trainer.strategy.root_device)
        own = self._step_sums.totals | {_NORM: norm if trainer.is_global_zero else 0}
        totals, others = summed_over_ranks(trainer, own, memories + (self._unused.take_uses() if self._unused else []))
        if self._unused:
            self._unused.drop(others[trainer.world_size :])
        return totals, max(others[: trainer.world_size])

    def _stop_watching_weights(self) -> None:
        if self._unused:
            self._unused.close()
        self._unused = None

    def _metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        """What is logged, from the sums over all ranks."""
        return per_target(totals, prefix)

    def _assumed_targets(self) -> int:
        step = self._step_slots[-1].step if self._step_slots else None
        return max(step.targets, 1) if step else _GUESSED_TARGETS

    def _set_learning_rate(self, optimizer: Optimizer) -> float:
        taken = self.trainer.global_step
        total = loop.steps_in_run(self.trainer, self._step_slots[-1].step if self._step_slots else None, taken + 1)
        if total is None and self._schedule.needs_length:
            raise _no_length(self._schedule)
        factor = self._schedule.factor(taken, total or math.inf)
        for group, settings in zip(optimizer.param_groups, self._group_settings, strict=True):
            group["lr"] = settings["lr"] * factor
        return self._recipe.learning_rate * factor

    def _log_evaluation(self, prefix: str) -> None:
        by_source = {source: sums.over_ranks(self.trainer) for source, sums in self._evaluation_sums.items()}
        if by_source:
            names = next(iter(by_source.values()))
            self._log(
                self._metrics({name: sum(totals[name] for totals in by_source.values()) for name in names}, prefix)
            )
        if len(by_source) > 1:
            for source, totals in by_source.items():
                self._log(self._metrics(totals, f"{prefix}/{source}"))

    def _log(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            # The values are the same on every rank. Taking their maximum says so to Lightning, and changes nothing.
            synced = self.trainer.world_size > 1 and not self.trainer.training
            shown = name in ("train/loss", "val/loss")
            # Lightning would put a plain number on the device, and each of its readers would wait for it.
            logged = float(value) if synced else torch.tensor(float(value))
            self.log(name, logged, prog_bar=shown, batch_size=1, sync_dist=synced, reduce_fx="max")


def _add_own_section(module: LightningModule, state_dict: dict[str, Any], *_: object) -> None:
    checkpoint: dict[str, Any] = {"state_dict": state_dict}
    module.on_save_checkpoint(checkpoint)
    state_dict[STATE_KEY] = checkpoint[STATE_KEY]


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _no_length(schedule: Schedule) -> UserError:
    what = "a warmup_steps below 1" if 0 < schedule.warmup_steps < 1 else f"the {schedule.name} schedule"
    return UserError(f"The run has no known length, which {what} needs. Set trainer.max_steps.")
