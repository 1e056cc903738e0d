"""What a user's own DeepSpeed config may not say, because the run would then take other steps than one process."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_llm.errors import UserError

_SET_ELSEWHERE = {
    "optimizer": "the module's optimizer",
    "scheduler": "the module's schedule",
    "gradient_clipping": "trainer.gradient_clip_val",
    "gradient_accumulation_steps": "the data's batches_per_step",
    "train_batch_size": "the data's batches_per_step",
    "torch_autocast": "trainer.precision",
}
_HALVES = {"bf16": "bf16", "fp16": "16"}


def require_supported(config: Mapping[str, Any], precision: str) -> None:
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
