"""Only the caller can allow code to run, never a checkpoint."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import LightningModule

from lightning_llm.compat.lightning import read_without_weights

_FOR_TRANSFORMERS = ("model_kwargs", "teacher_kwargs")


def harmless_settings(checkpoint: Any, weights_only: bool | None) -> dict[str, Any]:
    """Replacements for the hyperparameters of a checkpoint, a path or an open file, that would run code.

    Lightning's `load_from_checkpoint` passes the saved ones to the constructor as if the caller had given them.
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
