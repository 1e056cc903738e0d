"""One device's share of a traced step under DDP, FSDP or ZeRO. This part is arithmetic, and is not traced."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_llm.core.estimate.trace import Memory, Trace

_HALVES = {"bf16-mixed": "bf16-true", "16-mixed": "bf16-true", "16-true": "bf16-true"}
# The elements of the bucket in which DeepSpeed reduces gradients.
_BUCKET = 2e8


@dataclass(frozen=True)
class Sharing:
    """`stage` is ZeRO's, and FSDP shards what its third does."""

    devices: int
    kind: Literal["DDP", "FSDP", "ZeRO"] = "DDP"
    stage: int = 0
    offloads_optimizer: bool = False
    offloads_weights: bool = False

    @classmethod
    def of(cls, devices: int, name: str, options: Mapping[str, Any]) -> "Sharing":
        """From a strategy's name or class path, and its `init_args`."""
        if "ModelParallel" in name or "model_parallel" in name:
            return cls(devices, "FSDP", 3)
        if "deepspeed" not in name.lower():
            return cls(devices)
        own = (options["config"] if isinstance(options.get("config"), dict) else {}).get("zero_optimization", {})
        stage = (
            int(found[1]) if (found := re.search(r"stage_(\d)", name)) else own.get("stage", options.get("stage", 2))
        )
        optimizer = "offload" in name or options.get("offload_optimizer") or "offload_optimizer" in own
        weights = "3_offload" in name or options.get("offload_parameters") or "offload_param" in own
        return cls(devices, "ZeRO", stage, bool(optimizer), bool(weights))

    def precision_of_passes(self, precision: str) -> str:
        """Under mixed precision a sharded model computes with half weights, and keeps the whole ones apart."""
        is_narrowed = self.kind == "ZeRO" or (self.kind == "FSDP" and precision == "bf16-mixed")
        return _HALVES.get(precision, precision) if is_narrowed else precision

    def share(self, traced: Trace, widening: int) -> Memory:
        """The whole weights take `widening` times the bytes of those in the trace."""
        whole, trained, devices = traced.peaks[-1], traced.trained_bytes, self.devices
        if self.kind == "DDP":
            # Its buckets are a second copy of the gradients.
            return whole._replace(gradients=whole.gradients + trained * (devices > 1))
        gathered = min(traced.gathered_bytes, whole.weights)
        in_flight = min(gathered, trained)
        if self.kind == "FSDP":
            weights = whole.weights * widening / devices + gathered
            gradients, optimizer = (trained / devices + in_flight) * widening, whole.optimizer * widening / devices
        else:
            weights = (
                whole.weights / devices * (not self.offloads_weights) + gathered if self.stage == 3 else whole.weights
            )
            bucket = min(trained, _BUCKET * trained / traced.trained_parameters)
            gradients = bucket + (trained if self.stage < 2 else trained / devices * (not self.offloads_optimizer))
            # Beside its state the optimiser has float32 weights, and in its step their gradients.
            optimizer = (whole.optimizer + 2 * trained) * widening / devices * (not self.offloads_optimizer)
        return Memory(int(weights), int(gradients), int(optimizer), whole.activations)
