"""What ZeRO and FSDP share: a copy of the module's models runs on the devices, and the originals wait on the host.

So the module loads, checks, probes and exports ordinary transformers models, and has them back when a call ends.
Where the weights are sharded only the first rank has originals, and those are offloaded to disk.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, ClassVar, TypeVar

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.offload import offloaded
from lightning_llm.modeling.loading.quantization import quantization_of
from lightning_llm.modeling.loading.sharding import fill, skeleton
from lightning_llm.modeling.lockstep import layerdrop_setting, mark_sharded
from lightning_llm.runtime.distributed import on_first_rank
from lightning_llm.runtime.gradients import Gradient
from lightning_llm.runtime.out_of_memory import explaining
from lightning_llm.runtime.strategies.folder import LAYOUT, read_meta, require_resumable, write_meta
from lightning_llm.runtime.strategies.shard_files import read_whole

T = TypeVar("T")

_WHOLE_MATRICES = ("Adafactor", "Muon", "LBFGS", "AdamW8bit")


class ShardedStrategy(ParallelStrategy):
    kind: ClassVar[str]
    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = False
    _originals: tuple[tuple[Any, nn.Module], ...] = ()
    _resumed: tuple[Path, dict[str, Any]] | None = None

    @property
    def shards_weights(self) -> bool:
        return True

    @property
    def share_of_state(self) -> float:
        """How much of the optimiser's state a device holds."""
        return 1 / self.world_size

    @property
    def unsplit(self) -> str:
        """For a message: where memory has run out. The other ranks are in the middle of a collective by then."""
        return f"in a micro-batch, which {self.kind} cannot do again in parts"

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        with explaining(self.lightning_module, self.unsplit):
            return super().backward(*args, **kwargs)

    def run_filler(self, batch: Any, batch_idx: int) -> None:
        """Both passes of a micro-batch whose loss is zero, outside Lightning's loop."""
        loss: Any = self.training_step(batch, batch_idx)
        with explaining(self.lightning_module, self.unsplit):
            self._backward_of_filler(loss)

    def _backward_of_filler(self, loss: Tensor) -> None:
        loss.backward()

    def gradient(self) -> Gradient:
        raise NotImplementedError

    def _shard_trained(self, copy: nn.Module, whole: nn.Module) -> None:
        raise NotImplementedError

    def _start_training(self, trainer: Trainer) -> None:
        """Build the optimiser, and load the shards of `_resumed`."""
        raise NotImplementedError

    def _save_shards(self, folder: Path) -> dict[str, Any]:
        """Write this rank's shards, and return what the checkpoint's layout says about them."""
        raise NotImplementedError

    def _check_resume(self, layout: Mapping[str, Any] | None) -> None:
        require_resumable(layout, under_zero=self.kind == "ZeRO")

    def _whole(self, weight: nn.Parameter) -> Tensor:
        raise NotImplementedError

    def _dtype(self) -> torch.dtype | None:
        """The dtype of the weights on the device, or None to keep their own."""
        return self._half() if self.precision_plugin.precision.endswith("-true") else None

    def _half(self) -> torch.dtype | None:
        """The dtype of the Trainer's precision, if that is a half one, mixed or true."""
        return {"bf16": torch.bfloat16, "16": torch.float16}.get(self.precision_plugin.precision.partition("-")[0])

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.optimizers, self.lr_scheduler_configs = [], []
        # Gathered weights are written in place, which inference mode forbids.
        trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        fitting = trainer.state.fn == "fit"
        self._require_shardable(module, fitting)
        self._originals = tuple((owner, owner.model) for owner in module.model_owners())
        module.forget_paths()
        wholes = [whole for _, whole in self._originals]
        # Copied together, a LoRA model and its reference go on sharing their frozen weights. Shards cannot be shared.
        copies = [skeleton(whole) for whole in wholes] if self.shards_weights else skeleton(wholes)
        for (owner, whole), copy in zip(self._originals, copies, strict=True):
            owner.model = copy
            if not self.shards_weights:
                fill(copy, whole, self.root_device, self._dtype())
                continue
            (self._shard_trained if fitting and owner is module else self._shard)(copy, whole)
            mark_sharded(copy, whole, self.root_device, partial(on_first_rank, trainer))
        module.to(self.root_device)
        self._trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad and fitting}
        self._gathered_at: int | None = None
        if fitting:
            self._start_training(trainer)
        self._resumed = None
        self.barrier()

    def teardown(self) -> None:
        self.gather()
        self._give_back()
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    def on_exception(self, exception: BaseException) -> None:
        """The other ranks may be gone, so nothing is gathered."""
        self._give_back()

    def gather(self) -> None:
        """Copy what has been trained into the original, on each rank that holds its weights."""
        if not self._originals or self._gathered_at == (step := self._trainer().global_step):
            return
        module, whole = self._originals[0]
        with torch.no_grad():
            for name, weight in self._trained.items():
                original, trained = whole.get_parameter(name.removeprefix("model.")), self._whole(weight)
                if not original.is_meta:
                    with self._on_host():
                        original.data = trained.to(original.device, original.dtype, copy=True)
            if self._trained:
                for name, buffer in module.model.named_buffers():
                    whole.get_buffer(name).copy_(buffer)
        self._gathered_at = step

    def on_originals(self, work: Callable[[], T]) -> T | None:
        """The first rank does `work` on whole models, and the others wait for it."""
        return on_first_rank(self._trainer(), partial(self._with_originals, work))

    def with_whole_weights(self, work: Callable[[], None], awaited: bool) -> None:
        """The first rank does `work` on the trained model. Once a Trainer's call has ended, no rank has to wait."""
        if self._originals or awaited:
            self.gather()
            self.on_originals(work)
        elif self.is_global_zero:
            self._with_originals(work)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The frozen weights and the buffers. Trained weights are saved in shards."""
        if not self._originals:
            raise UserError(
                f"Under {self.kind} a checkpoint can be saved only while the Trainer fits. "
                "Add RunFolder to its callbacks, or call the module's export."
            )
        module, whole = self._originals[0]
        buffers = dict(module.named_buffers(remove_duplicate=False))
        state = whole.state_dict(prefix="model.", keep_vars=True).items()
        return {name: buffers.get(name, value).detach() for name, value in state if not value.requires_grad}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        folder = Path(self.broadcast(str(filepath)))
        layout = self._save_shards(folder) | {"kind": self.kind, "ranks": self.world_size, "ties": dict(self._ties())}
        self.barrier()
        on_first_rank(self._trainer(), lambda: write_meta(folder, checkpoint, layout))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Read what is whole in a checkpoint. On a resume, its shards wait for the sharded copy in `setup`."""
        path, trainer = Path(checkpoint_path), self._trainer()
        checkpoint = read_meta(path)
        if trainer.state.fn == "fit":
            self._check_resume(checkpoint.get(LAYOUT))
            self._resumed = (path, checkpoint)
        elif LAYOUT in checkpoint:
            whole = self.on_originals(lambda: read_whole(path))
            checkpoint = whole or checkpoint
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load = self._trainer().lightning_module.load_state_dict
        self.on_originals(lambda: load(checkpoint["state_dict"], strict and LAYOUT not in checkpoint))

    def _on_host(self) -> AbstractContextManager[None]:
        """Offload whole models to the run's disk. A temporary folder is often small, or itself in memory."""
        folder = str(self._trainer().default_root_dir)
        return offloaded(Path(gettempdir() if "://" in folder else folder)) if self.shards_weights else nullcontext()

    def _with_originals(self, work: Callable[[], T]) -> T:
        copies = [(owner, owner.model) for owner, _ in self._originals]
        _put(self._originals)
        try:
            with self._on_host():
                return work()
        finally:
            _put(copies)

    def _shard(self, copy: nn.Module, whole: nn.Module) -> None:
        """Shard `copy` with FSDP2, which needs no engine, and so also serves ZeRO-3 for whatever does not train."""
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        half = torch.bfloat16 if self.precision_plugin.precision == "bf16-mixed" else None
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)

        def shard(unit: nn.Module, is_root: bool) -> None:
            # The fused head reads its weight after the model's forward pass, so the root stays gathered.
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=not is_root)

        fill(copy, whole, self.root_device, self._dtype(), shard)

    def _require_shardable(self, module: Any, fitting: bool) -> None:
        for owner in module.model_owners():
            require_whole_base(self, quantization_of(owner.model))
        if outside := [name for name, _ in module.named_parameters() if not name.startswith("model.")]:
            raise UserError(f"Under {self.kind} all weights must be in the module's model, and {outside[0]} is not.")
        if fitting and self.shards_weights and (name := layerdrop_setting(module)):
            raise UserError(
                f"The model's {name} lets each rank skip other layers, but with sharded weights all must run the same. "
                f"Set {name} to 0 in model_kwargs or model_config, or use ZeRO-2 or ddp."
            )

    def _require_elementwise(self, optimizer: torch.optim.Optimizer) -> None:
        if (name := type(optimizer).__name__) in _WHOLE_MATRICES:
            way = "Use ddp, or FSDP with the optimizer muon" if name == "Muon" else "Use ddp"
            raise UserError(f"{name} needs whole matrices, and {self.kind} gives each rank a part of them. {way}.")

    def _ties(self) -> Iterator[tuple[str, str]]:
        """Each further name of a trained weight, with its first."""
        first: dict[int, str] = {}
        for name, weight in self._originals[0][1].named_parameters("model", remove_duplicate=False):
            if weight.requires_grad and first.setdefault(id(weight), name) != name:
                yield name, first[id(weight)]

    def _give_back(self) -> None:
        _put(self._originals)
        if self._originals:
            # The module's packed models would go on running the copy, and keep that on the device.
            self._originals[0][0].forget_paths()
            self.model = self.lightning_module
            self.optimizers, self.lr_scheduler_configs = [], []
        self._originals, self._trained, self._resumed = (), {}, None

    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer


def require_whole_base(strategy: object, quantization: str | None) -> None:
    """Refuse a quantised model under ZeRO and FSDP, which would part its weights from their scales."""
    if quantization and isinstance(strategy, ShardedStrategy):
        raise UserError(
            f"A model in {quantization} cannot run under {strategy.kind}. Use configs/trainer/ddp.yaml, "
            "or set quantize to null and start from whole weights, such as a merged export."
        )


def _put(models: Iterable[tuple[Any, nn.Module]]) -> None:
    for owner, model in models:
        owner.model = model
