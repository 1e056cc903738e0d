"""What a module or a DataModule adds to a checkpoint: its version, what it may hold, and when it does not fit."""

from collections.abc import Mapping
from typing import Any

from lightning_llm.errors import UserError, require_readable_version

FORMAT_VERSION = 1
STATE_KEY = "lightning_llm"
"""The key of what a task's module adds to Lightning's checkpoint."""


def module_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    if STATE_KEY not in checkpoint:
        raise UserError("This checkpoint was not written by a lightning_llm module.")
    state: dict[str, Any] = checkpoint[STATE_KEY]
    require_readable_version("This checkpoint", state["version"], FORMAT_VERSION)
    return state


def require_same_settings(saved: Mapping[str, Any], now: Mapping[str, Any], opaque: tuple[str, ...] = ()) -> None:
    """Refuse a resume by the names of the settings that changed. `opaque` ones are named without their values."""
    changes = [
        f"{name} has changed" if name in opaque else f"{name} was {saved[name]} and is now {value}"
        for name, value in now.items()
        if name in saved and saved[name] != value
    ]
    if changes:
        raise UserError(
            f"This run cannot resume from its checkpoint: {'; '.join(changes)}. "
            "Change that back, or start a new run in another trainer.default_root_dir."
        )


def is_plain(value: object) -> bool:
    """Whether a checkpoint can hold `value` and still load without running code."""
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)
