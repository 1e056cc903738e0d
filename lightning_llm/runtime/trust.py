"""Only the caller can allow code to run, never a checkpoint."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lightning import LightningModule
from lightning.fabric.utilities.cloud_io import _load

_FOR_TRANSFORMERS = ("model_kwargs", "teacher_kwargs")


class WaryModule(LightningModule):
    """Lightning passes a checkpoint's hyperparameters to the constructor as if the caller had given them."""

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's. A model that needs `trust_remote_code` must be given it again, in `model_kwargs`."""
        start = None if isinstance(checkpoint_path, str | Path) else checkpoint_path.tell()
        saved = _load(checkpoint_path, "meta", kwargs.get("weights_only") is not False)
        if start is not None:
            checkpoint_path.seek(start)
        harmless = _harmless(saved.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        loaded: Self = super().load_from_checkpoint(checkpoint_path, *args, **harmless | kwargs)
        return loaded


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What replaces the settings that would run code."""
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
