"""DeepSpeed's ZeRO, on Lightning's `DeepSpeedStrategy`.

Lightning accumulates and we clip, as under DDP. The engine is told where a step ends, and only reduces and updates.
"""

import logging
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from torch import Tensor, nn

from lightning_llm.compat.deepspeed import FixedOrder, skip_shared_memory_op
from lightning_llm.compat.lightning import just_stepped
from lightning_llm.console import say
from lightning_llm.data.atomic import partial_name, remove
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.layers import layers_of
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.sharding import fill
from lightning_llm.runtime.distributed import on_first_rank
from lightning_llm.runtime.gradients import Gradient, ZeroGradient
from lightning_llm.runtime.strategies import shard_files
from lightning_llm.runtime.strategies.base import ShardedStrategy
from lightning_llm.runtime.strategies.folder import LAYOUT, refuse_resume
from lightning_llm.runtime.strategies.shard_files import ZERO_TAG, deepspeed

_SET_ELSEWHERE = {
    "optimizer": "the module's optimizer",
    "scheduler": "the module's schedule",
    "gradient_clipping": "trainer.gradient_clip_val",
    "gradient_accumulation_steps": "the data's batches_per_step",
    "train_batch_size": "the data's batches_per_step",
    "torch_autocast": "trainer.precision",
}
_HALVES = {"bf16": "bf16", "fp16": "16"}


class Zero(ShardedStrategy, DeepSpeedStrategy):  # type: ignore[misc]
    kind = "ZeRO"
    handles_gradient_accumulation = False

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage_3

    @property
    def share_of_state(self) -> float:
        offload = (self.config or {}).get("zero_optimization", {}).get("offload_optimizer") or {}
        return 1 / self.world_size if offload.get("device", "none") == "none" else 0

    def setup_environment(self) -> None:
        assert self.config is not None
        require_supported(self.config, self.precision_plugin.precision)
        if self.zero_stage_3 and getattr(self.lightning_module, "torch_compile", False):
            raise UserError(
                "torch_compile cannot compile past the hooks that ZeRO-3 puts on every linear layer. "
                "Turn it off, or use configs/trainer/fsdp.yaml."
            )
        if (theirs := deepspeed("accelerator").get_accelerator().device_name()) != (ours := self.root_device.type):
            raise UserError(
                f"The Trainer runs on {ours}, but DeepSpeed has chosen {theirs}. Set DS_ACCELERATOR={ours}."
            )
        # DeepSpeed would draw this warning from torch at every layer.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
        if ours == "cpu":
            skip_shared_memory_op(deepspeed("ops"))
            self.parallel_devices = [torch.device("cpu", number) for number in range(self.num_processes)]
        DDPStrategy.setup_environment(self)
        if ours == "cpu":
            self.parallel_devices = [torch.device("cpu")] * self.num_processes

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def pre_backward(self, closure_loss: Tensor) -> None:
        self.deepspeed_engine.set_gradient_accumulation_boundary(just_stepped(self._trainer()))

    def gradient(self) -> Gradient:
        self._gradient.begin()
        return self._gradient

    def _backward_of_filler(self, loss: Tensor) -> None:
        self.deepspeed_engine.set_gradient_accumulation_boundary(False)
        self.deepspeed_engine.backward(loss)

    def _stage(self) -> int:
        assert self.config is not None
        return int(self.config.get("zero_optimization", {}).get("stage", 0))

    def _dtype(self) -> torch.dtype | None:
        """DeepSpeed's mixed precision has half weights on the device, and float32 ones in the optimiser."""
        return self._half() or torch.float32

    def _engine_config(self) -> dict[str, Any]:
        config = deepcopy(self.config or {})
        config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
        config |= {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
        zero = config["zero_optimization"]
        # DeepSpeed's own list names blocks whose experts are one tensor by now, and reduces them twice in two passes.
        zero.setdefault("leaf_module", {"classes": []})
        # A bucket is allocated at every backward pass, and the stock size is 800 MB.
        enough = sum(weight.numel() for weight in self._originals[0][1].parameters() if weight.requires_grad) + 1024
        zero["reduce_bucket_size"] = min(int(zero.get("reduce_bucket_size", 5e8)), enough)
        if self._dtype() == torch.bfloat16:
            config["bf16"] = config.get("bf16", {}) | {"enabled": True}
        elif self._dtype() == torch.float16:
            names = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
            config["fp16"] = {name: getattr(self, name) for name in names} | config.get("fp16", {}) | {"enabled": True}
        return config

    def _shard_trained(self, copy: nn.Module, whole: nn.Module) -> None:
        zero, config = deepspeed().zero, self._engine_config()
        for block in copy.modules():
            # Each rank calls other experts, so where they are modules of their own, they are gathered as one.
            if isinstance(getattr(block, "experts", None), nn.ModuleList | nn.ModuleDict):
                deepspeed("utils").set_z3_leaf_module(block, True)

        def shard(unit: nn.Module, is_root: bool) -> None:
            zero.Init(unit, config_dict_or_path=config, dtype=self._dtype(), remote_device=self.remote_device)

        fill(copy, whole, self.root_device, self._dtype(), shard)

    def _whole(self, weight: nn.Parameter) -> Tensor:
        whole: Tensor = deepspeed("utils").safe_get_full_fp32_param(weight)
        return whole

    def _check_resume(self, layout: Mapping[str, Any] | None) -> None:
        super()._check_resume(layout)
        assert layout is not None
        if (layout["stage"] == 3) != self.zero_stage_3:
            reason = f"ZeRO's stage was {layout['stage']} and is now {self._stage()}"
            raise refuse_resume(reason, "Change that back")
        if layout["ranks"] != self.world_size and not layout["convertible"]:
            reason = (
                f"it was saved by {layout['ranks']} rank(s) and there are now {self.world_size}, and DeepSpeed "
                "converts only the state of Adam and AdamW, without amsgrad or NVMe offload"
            )
            raise refuse_resume(reason, f"Resume it on {layout['ranks']} rank(s)")

    def _start_training(self, trainer: Trainer) -> None:
        # DeepSpeedStrategy's own method builds none, and leaves that to the setup which ours replaces.
        Strategy.setup_optimizers(self, trainer)
        self._require_elementwise(optimizer := self.optimizers[0])
        converts = self._resumed is not None and self._resumed[1][LAYOUT]["ranks"] != self.world_size
        config = self._engine_config()
        # Every rank's file must be complete when the save returns, so no other writer of DeepSpeed's is used.
        config["checkpoint"] = config.get("checkpoint", {}) | {"load_universal": converts, "writer": None}
        logger = logging.getLogger("DeepSpeed")
        level = logger.level
        # DeepSpeed warns of every torch optimiser but Adam.
        logger.setLevel(logging.ERROR)
        self.model, engine_optimizer, _, _ = deepspeed().initialize(
            args=Namespace(device_rank=self.root_device.index or 0),
            config=config,
            model=self._shell(),
            optimizer=optimizer,
            dist_init_required=False,
        )
        logger.setLevel(level)
        self.optimizers = [engine_optimizer]
        if not self.zero_stage_3:
            FixedOrder(engine_optimizer, self._trained.values())
        self._gradient = ZeroGradient(engine_optimizer, optimizer)
        self._convertible = isinstance(optimizer, torch.optim.Adam) and not optimizer.defaults["amsgrad"]
        self._convertible &= not self.deepspeed_engine.zero_nvme_offload_optimizer()
        if self._resumed is not None:
            (self._load_converted if converts else self._load)(self._resumed[0])

    def _shell(self) -> nn.Module:
        shell = _Shell(self.lightning_module)
        if self.zero_stage_3:
            in_layers = {id(weight) for layer in layers_of(base_of(shell.model)) for weight in layer.parameters()}
            # The fused head reads its weight outside the model, so the rest stay gathered for a whole micro-batch.
            for weight in (weight for weight in shell.parameters() if id(weight) not in in_layers):
                deepspeed().zero.register_external_parameter(shell, weight)
        return shell

    def _load(self, path: Path) -> None:
        with shard_files.reading_zero(path):
            self.deepspeed_engine.load_checkpoint(str(path), ZERO_TAG, load_module_strict=False)

    def _load_converted(self, path: Path) -> None:
        say(f"Converting {path} for {self.world_size} rank(s).")
        folder = Path(self.broadcast(str(partial_name(path))))
        on_first_rank(self._trainer(), lambda: shard_files.make_universal(path, folder))
        self._load(folder)
        # Stage 3 gives all groups one and the same counter, which each of them would then raise.
        for state in self.optimizers[0].state.values():
            state["step"] = deepcopy(state["step"])
        self.barrier()
        on_first_rank(self._trainer(), lambda: remove(folder))

    def _save_shards(self, folder: Path) -> dict[str, Any]:
        shard_files.save_zero(self.deepspeed_engine, folder)
        return {"stage": self._stage(), "convertible": self._convertible, "trained": list(self._trained)}

    def _give_back(self) -> None:
        if self.model is not self.lightning_module:
            self.deepspeed_engine.destroy()
        vars(self).pop("_gradient", None)
        super()._give_back()


class _Shell(nn.Module):
    """Takes the engine's hooks in the module's place. They outlast the engine, and would break its next fit."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.model: nn.Module = module.model
        self._call, self._train = module.__call__, module.train

    def train(self, mode: bool = True) -> Self:
        """Lightning switches only the engine to evaluation, and a task reads its module's mode."""
        self.training = mode
        self._train(mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def require_supported(config: Mapping[str, Any], precision: str) -> None:
    """Refuse a user's own DeepSpeed config under which the run would take other steps than one process."""
    for key in config.keys() & _SET_ELSEWHERE:
        raise UserError(f"The DeepSpeed config sets {key}. Remove it, and set {_SET_ELSEWHERE[key]}.")
    for key in _left_to_fill(config):
        raise UserError(f'The DeepSpeed config has "auto" for {key}, which only transformers fills in. Remove it.')
    for key, bits in _HALVES.items():
        if config.get(key, {}).get("enabled") and precision.partition("-")[0] != bits:
            raise UserError(
                f"The DeepSpeed config enables {key}, but trainer.precision is {precision}. Set it to {bits}-mixed."
            )
    zero = config.get("zero_optimization", {})
    if not zero.get("stage"):
        raise UserError("DeepSpeed is supported with ZeRO stage 1, 2 or 3. Set a stage, or use ddp.")
    offload = zero.get("offload_optimizer") or {}
    widens = precision.startswith("bf16") and config.get("data_types", {}).get("grad_accum_dtype") == "fp32"
    # With each of these the engine steps by another way, on gradients that are neither scaled nor clipped.
    bypasses = {
        "zenflow": zero.get("zenflow"),
        "an offload ratio below 1": offload.get("ratio", 1) != 1,
        "grad_accum_dtype at stage 1": widens and zero["stage"] == 1 and not offload,
    }
    for what in (what for what, is_set in bypasses.items() if is_set):
        raise UserError(f"The DeepSpeed config sets {what}, which is not supported. Remove it.")


def _left_to_fill(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _left_to_fill(value))
        elif value == "auto" and key != "train_micro_batch_size_per_gpu":
            yield key
