"""The `--device` of the commands that run an exported model."""

import torch

from lightning_llm.errors import UserError


def usable_device(name: str | None) -> torch.device:
    """The device of this name, by default a GPU if there is one. It is tried here, before a model is loaded."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(f"device {name} cannot be used: {cause}. Give one such as cpu or cuda:0.") from error
    return torch.device(name)
