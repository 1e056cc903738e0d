"""A run's cost under its own settings, and the cheapest change with which it fits a GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.estimate.sharing import Sharing
from lightning_llm.core.estimate.trace import Memory, Trace, trace
from lightning_llm.core.estimate.workload import Workload
from lightning_llm.core.module.base import BaseModule
from lightning_llm.errors import UserError
from lightning_llm.modeling.gpus import Gpu

# A process takes some of a GPU for itself, and the allocator cannot use every gap.
_CONTEXT, _USABLE = 600e6, 0.95
_MOST_DEVICES = 1024
_CHECKPOINTING = {"gradient_checkpointing": True}


class Cost(NamedTuple):
    traced: Trace
    memory: Memory
    checkpoint_bytes: int


class Change(NamedTuple):
    """Settings of the module, a lower `batch_tokens`, and a way to shard. `memory` is the peak with them."""

    settings: Mapping[str, Any]
    batch_tokens: int | None
    sharing: Sharing
    memory: Memory


def room_on(gpu: Gpu) -> int:
    """The bytes that tensors may take."""
    return int(gpu.memory * _USABLE - _CONTEXT)


@dataclass(frozen=True)
class Estimator:
    """`module_with` builds the run's module anew, with some settings changed. Without a `gpu` the run is on a CPU."""

    module_with: Callable[[Mapping[str, Any]], BaseModule]
    data: TaskDataModule
    workload: Workload
    step_size: int
    precision: str
    gpu: Gpu | None

    def cost(
        self, sharing: Sharing, settings: Mapping[str, Any] | None = None, budgets: Sequence[int | None] = (None,)
    ) -> Cost:
        """With the first of the `budgets` for `batch_tokens` that fits, or else the last."""
        module, precision = self.module_with(settings or {}), sharing.precision_of_passes(self.precision)
        if sharing.kind != "DDP" and module.hparams.get("quantize"):
            raise UserError(f"A quantised model cannot run under {sharing.kind}. Use configs/trainer/ddp.yaml.")
        widening = self._widening(module, sharing)
        worst = [self.workload.worst.of_settings(budget) for budget in budgets]
        accumulates = self.step_size > sharing.devices or sharing.kind != "DDP"
        given = self.data, self.workload.first, worst, precision, self.gpu is not None, accumulates
        traced = trace(module, *given, lambda traced: self.fits(sharing.share(traced, widening)))
        checkpoint = (traced.saved_bytes + traced.peaks[-1].optimizer) * widening
        return Cost(traced, sharing.share(traced, widening), checkpoint)

    def fits(self, memory: Memory | float) -> bool:
        return self.gpu is None or (sum(memory) if isinstance(memory, Memory) else memory) <= room_on(self.gpu)

    def cheapest_change(self, sharing: Sharing, cost: Cost) -> Change | None:
        """First come the changes that leave the result as it is, and last the one that needs more devices."""
        module, smaller = self.module_with({}), self.workload.worst.smaller_budgets()
        for settings, way, least in self._candidates(module.hparams, sharing, cost):
            budgets = [*([None] if settings or way != sharing else []), *smaller]
            if budgets and self.fits(least) and self.fits((found := self.cost(way, settings, budgets)).memory):
                return Change(settings, budgets[len(found.traced.peaks) - 1], way, found.memory)
        if module.hparams.get("quantize"):
            return None
        settings, budget = _untried(module.hparams, _CHECKPOINTING), min(smaller, default=None)
        way = Sharing(sharing.devices, "FSDP", 3)
        traced, widening = self.cost(way, settings, [budget]).traced, self._widening(module, way)
        counts = (2**power for power in range(sharing.devices.bit_length(), _MOST_DEVICES.bit_length()))
        ways = (Sharing(devices, "FSDP", 3) for devices in counts)
        changes = (Change(settings, budget, way, way.share(traced, widening)) for way in ways)
        return next((change for change in changes if self.fits(change.memory)), None)

    def _candidates(
        self, now: Mapping[str, Any], sharing: Sharing, cost: Cost
    ) -> Iterator[tuple[dict[str, Any], Sharing, float]]:
        """Each with the least memory that it could take, which spares the trace of one that is hopeless."""
        held, parameters = sum(cost.memory[:3]), cost.traced.parameters
        ways: list[tuple[dict[str, Any], Sharing, float]] = [({}, sharing, held)]
        if sharing.devices > 1 and sharing.stage < 3 and not now.get("quantize"):
            ways += [({}, Sharing(sharing.devices, "FSDP", 3), cost.checkpoint_bytes / sharing.devices)]
        if adapter := _untried(now, {"lora": True}):
            ways += [(adapter, sharing, cost.traced.saved_bytes if sharing.stage < 3 else 0)]
        if "quantize" in now and now["quantize"] != "4bit":
            ways += [(adapter | {"quantize": "4bit"}, Sharing(sharing.devices), parameters / 2)]
        for settings, way, least in ways:
            yield settings, way, least
            if checkpointing := _untried(now, _CHECKPOINTING):
                yield settings | checkpointing, way, least

    def _widening(self, module: BaseModule, sharing: Sharing) -> int:
        """How many times the bytes of a sharded model's half weights its whole ones take."""
        options = module.hparams.get("model_kwargs") or {}
        loads_half = str(options.get("dtype", options.get("torch_dtype"))).endswith(("16", "auto"))
        is_half = sharing.precision_of_passes(self.precision) == "bf16-true"
        return 2 if is_half and (sharing.kind == "ZeRO" or (self.precision == "bf16-mixed" and not loads_half)) else 1


def _untried(now: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `settings` that the module has, and that are off."""
    return {name: value for name, value in settings.items() if name in now and now[name] in (None, False)}
