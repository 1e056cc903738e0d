"""The precision of a command that sets none."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.plugins import Precision

from lightning_llm.errors import UserError
from lightning_llm.runtime.checkpoint_state import STATE_KEY
from lightning_llm.runtime.checkpoints import Checkpoints
from lightning_llm.runtime.hardware import first_device, has_bfloat16
from lightning_llm.runtime.strategies.folder import is_whole, read_meta


def choose_precision(trainer: Mapping[str, Any], checkpoint: Path | None) -> Any:
    """The precision in a Trainer's settings, else that of the run it resumes, else the device's best.

    None stands for Lightning's float32. Mixed precision on a GPU turns TF32 on, for the products that stay float32.
    """
    plugins = trainer["plugins"] if isinstance(trainer["plugins"], list) else [trainer["plugins"]]
    if any(isinstance(plugin, Precision) for plugin in plugins):
        return trainer["precision"]
    # Asking the GPU starts CUDA, which the ranks of a forking strategy could not start again.
    forks = any(word in str(trainer["strategy"]) for word in ("fork", "notebook"))
    is_capable, precision = not forks and has_bfloat16(first_device(trainer["accelerator"])), trainer["precision"]
    if precision is None:
        earlier = reversed(Checkpoints(Path(trainer["default_root_dir"] or ".").expanduser()).by_step().values())
        checkpoint = checkpoint or next(filter(is_whole, earlier), None)
        precision = _precision_of(checkpoint) if checkpoint else "bf16-mixed" if is_capable else None
    if is_capable and "mixed" in str(precision):
        torch.set_float32_matmul_precision("high")
    return precision


def _precision_of(checkpoint: Path) -> Any:
    """The precision that a checkpoint records. If it records none, that of its run's `config.yaml`."""
    precision = None
    # Another's module may write a checkpoint that only its own strategy reads.
    with suppress(UserError):
        precision = read_meta(checkpoint).get(STATE_KEY, {}).get("precision")
    if precision is None and (config := checkpoint.parent.parent / "config.yaml").is_file():
        precision = yaml.safe_load(config.read_bytes()).get("trainer", {}).get("precision")
    return None if precision == "32-true" else precision
