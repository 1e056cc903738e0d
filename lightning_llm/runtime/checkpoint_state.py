"""What a module or a DataModule adds to a checkpoint: its version, what it may hold, and when it does not fit."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import LightningModule

from lightning_llm.compat.lightning import read_without_weights
from lightning_llm.errors import UserError, require_readable_version

FORMAT_VERSION = 1
STATE_KEY = "lightning_llm"
"""The key of what a task's module adds to Lightning's checkpoint."""
_FOR_TRANSFORMERS = ("model_kwargs", "teacher_kwargs")


def module_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    if STATE_KEY not in checkpoint:
        raise UserError("This checkpoint was not written by a lightning_llm module.")
    state: dict[str, Any] = checkpoint[STATE_KEY]
    require_readable_version("This checkpoint", state["version"], FORMAT_VERSION)
    return state


def require_same_settings(
    saved: Mapping[str, Any], now: Mapping[str, Any], opaque: tuple[str, ...] = (), advice: str = ""
) -> None:
    """Refuse a resume by the names of the settings that changed. `opaque` ones are named without their values."""
    changes = [
        f"{name} has changed" if name in opaque else f"{name} was {saved[name]} and is now {value}"
        for name, value in now.items()
        if name in saved and saved[name] != value
    ]
    if changes:
        raise UserError(
            f"This run cannot resume from its checkpoint: {'; '.join(changes)}. "
            f"Change that back, or start a new run in another trainer.default_root_dir.{advice}"
        )


def is_plain(value: object) -> bool:
    """Whether a checkpoint can hold `value` and still load without running code."""
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def harmless_settings(checkpoint: Any, weights_only: bool | None) -> dict[str, Any]:
    """Replacements for the hyperparameters of a checkpoint, a path or an open file, that would run code.

    Only the caller can allow code to run, never a checkpoint. Lightning's `load_from_checkpoint` passes the saved ones
    to the constructor as if the caller had given them.
    """
    start = None if isinstance(checkpoint, str | Path) else checkpoint.tell()
    saved = read_without_weights(checkpoint, weights_only is not False)
    if start is not None:
        checkpoint.seek(start)
    settings = saved.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
    replaced: dict[str, Any] = {
        name: {key: value for key, value in settings[name].items() if not _runs_code(key, value)}
        for name in _FOR_TRANSFORMERS
        if settings.get(name)
    }
    optimizer = settings.get("optimizer")
    class_path = str(optimizer.get("class_path") if isinstance(optimizer, Mapping) else optimizer)
    module = class_path.partition(":")[0] if ":" in class_path else class_path.rpartition(".")[0]
    return replaced | ({"optimizer": None} if module and module not in sys.modules else {})


def _runs_code(key: str, value: object) -> bool:
    """An implementation named as `owner/repository` is a kernel that transformers downloads and imports."""
    return key == "trust_remote_code" or (key.endswith("_implementation") and "/" in str(value))
