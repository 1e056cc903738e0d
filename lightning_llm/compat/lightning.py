"""What this package needs of Lightning beyond its public interface."""

from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer


def attached_trainer(module: LightningModule) -> Trainer | None:
    """The module's trainer, if it has one. The public property raises where it has none."""
    return module._trainer


def set_hyperparameter(module: LightningModule | LightningDataModule, name: str, value: Any) -> None:
    """Changes what checkpoints save, and also what loggers are given, which is a copy from the constructor."""
    module.hparams[name] = module._hparams_initial[name] = value
